// Device memory shared between processes.
#include <algorithm>
#include <atomic>

#include "acl/shared.h"
#include "core/device.h"

namespace fake {
namespace {

struct Export {
  u64 offset;
  u64 size;
  bool for_anyone;
  int pids[64];
  std::atomic<int> importers;
};

struct OpenKey {
  std::unique_ptr<Shared<Export>> record;
  Uses exported;
  void* imported = nullptr;
};
auto& exports = *new std::map<std::string, OpenKey>;
auto& imports = *new std::map<std::string, OpenKey>;

Shared<Export>& exported(const char* key) {
  REQUIRE(exports.count(&DEREF(key)), kParameter, "this process does not hold the key '%s'", key);
  return *exports[key].record;
}

}  // namespace

API aclrtIpcMemGetExportKey(void* pointer, size_t size, char* key, size_t key_size, u64 flags) {
  return serve(__func__, [&] {
    REQUIRE(key && key_size == 65 && size && flags <= 1, kParameter,
            "a bad key length, size or flag");
    OpenKey open{std::make_unique<Shared<Export>>(), {}};
    device_memory(pointer, size, current_context()->device, open.exported);
    REQUIRE(reinterpret_cast<u64>(pointer) % kPage == 0, kUnaligned, "%p is not on a page boundary",
            pointer);
    Region& region = *open.exported[0];
    REQUIRE(region.kind == Region::kAllocated, kParameter, "only aclrtMalloc's memory has keys");
    auto& record = *open.record;
    record->offset = region.backing->offset + (static_cast<char*>(pointer) - region.base);
    record->size = size;
    record->for_anyone = flags;
    snprintf(key, key_size, "%d:%d:%zu", record.where().pid, record.where().fd,
             record.where().offset);
    exports[key] = std::move(open);
  });
}

API aclrtIpcMemSetImportPid(const char* key, const int* pids, size_t count) {
  return serve(__func__, [&] {
    REQUIRE(pids && count && count <= 64, kParameter, "between 1 and 64 pids are needed");
    std::copy_n(pids, count, exported(key)->pids);
  });
}

API aclrtIpcMemImportByKey(void** pointer, const char* key, u64 flags) {
  return serve(__func__, [&] {
    int device = current_context()->device;
    Whereabouts where;
    REQUIRE(pointer && key && flags <= 1 && !imports.count(key) &&
                sscanf(key, "%d:%d:%zu", &where.pid, &where.fd, &where.offset) == 3,
            kParameter, "a bad flag, or a key that is malformed or imported already");
    OpenKey open{std::make_unique<Shared<Export>>(where), {}};
    auto& record = *open.record;
    REQUIRE(record->size, kParameter, "the exporter has closed the key");
    REQUIRE(record->for_anyone || std::count(record->pids, record->pids + 64, getpid()), kParameter,
            "this process is not on the key's list");
    auto backing = std::make_shared<Backing>(where.pid, where.fd, record->offset, record->size);
    *pointer = open.imported = allocate(Region::kImported, device, backing, record->size);
    ++record->importers;
    imports[key] = std::move(open);
  });
}

API aclrtIpcMemClose(const char* key) {
  return serve(__func__, [&] {
    if (imports.count(&DEREF(key))) {
      remove_region(imports[key].imported, Region::kImported);
      --(*imports[key].record)->importers;
      imports.erase(key);
      return;
    }
    REQUIRE(exported(key)->importers == 0, kParameter, "importers close before the exporter");
    exports.erase(key);
  });
}

}  // namespace fake
