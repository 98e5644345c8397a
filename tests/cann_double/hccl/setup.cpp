// Making, asking about, suspending and destroying communicators.
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "core/files.h"
#include "hccl/communicator.h"

namespace fake {
namespace {

constexpr u32 kUnset = 0xffffffff;
constexpr u64 kRootMagic = 0x746f6f7220626c64;

struct RootInfo {
  u64 magic;
  u64 key;
  char unused[4084];
  u64 end_magic;
} __attribute__((packed));
static_assert(sizeof(RootInfo) == 4108);

constexpr struct Field {
  const char* name;
  u32 since;
  size_t offset;
  size_t size;
  bool is_text = false;
} kFields[] = {
    {"buffer", 1, 24, 4},
    {"deterministic", 1, 28, 4},
    {"name", 2, 32, 128, true},
    {"udi", 3, 160, 128, true},
    {"expansion", 4, 288, 4},
    {"traffic_class", 5, 292, 4},
    {"service_level", 5, 296, 4},
    {"world_rank", 6, 300, 4},
    {"job_id", 6, 304, 8},
    {"zero_copy", 7, 312, 1},
    {"exec_timeout", 8, 316, 4},
    {"algorithm", 8, 320, 1600, true},
    {"retry", 8, 1920, 50, true},
    {"retry_parameters", 8, 1970, 128, true},
    {"buffer_name", 9, 2098, 128, true},
    {"qos", 10, 2228, 4},
    {"window", 10, 2232, 8},
    {"queue_depth", 11, 2240, 4},
};

bool is_old_release() {
  return number_setting("CANN_DOUBLE_HCCL_CAPABILITY", 12) <= 6;
}

bool deterministic_by_call = false;  // What HcclSetConfig has set.
auto& communicators = *new std::set<std::shared_ptr<Communicator>>;

bool deterministic_by_default() {
  const char* variable = getenv("HCCL_DETERMINISTIC");
  return variable ? !strcasecmp(variable, "true") || !strcasecmp(variable, "strict")
                  : deterministic_by_call;
}

std::shared_ptr<NamedBuffer> buffer_named(int device, const std::string& name) {
  static auto& buffers = *new std::map<std::pair<int, std::string>, std::weak_ptr<NamedBuffer>>;
  auto buffer = buffers[{device, name}].lock();
  if (!buffer) buffers[{device, name}] = buffer = std::make_shared<NamedBuffer>();
  return buffer;
}

// The fields that are set, as text.
using Config = std::map<std::string, std::string>;

Config read_config(const char* bytes) {
  REQUIRE(bytes, kHcclNull, "the config is null");
  struct {
    size_t size;
    u32 magic, version;
    u64 reserved;
  } header;
  memcpy(&header, bytes, sizeof header);
  REQUIRE(header.magic == 0xf0f0f0f0, kHcclParameter, "the config's magic is %#x", header.magic);
  REQUIRE(header.version && !header.reserved, kHcclParameter,
          "the config's version is 0, or its reserved field is not");
  Config config{{"version", std::to_string(header.version)}};
  for (const Field& field : kFields) {
    if (field.since > header.version) break;
    REQUIRE(field.offset + field.size <= header.size, kHcclParameter,
            "%zu bytes are too few for a config of version %u", header.size, header.version);
    const char* at = bytes + field.offset;
    if (field.is_text) {
      REQUIRE(memchr(at, 0, field.size), kHcclParameter, "the config's %s has no end", field.name);
      if (*at) config[field.name] = at;
    } else {
      u64 value = 0;
      memcpy(&value, at, field.size);
      if (value != kUnset) config[field.name] = std::to_string(value);
    }
  }
  auto number = [&](const char* name) { return config.count(name) ? std::stoul(config[name]) : 1; };
  REQUIRE(!is_old_release() || (config.count("buffer") && config.count("deterministic")),
          kHcclParameter, "this release needs a buffer size and a value for deterministic");
  REQUIRE(number("buffer") > 0, kHcclParameter, "the buffer size is 0");
  REQUIRE(number("deterministic") <= 2, kHcclParameter, "deterministic is not 0, 1 or 2");
  return config;
}

u64 hash_of(const std::string& text) {
  return std::hash<std::string>{}(text);
}

double connect_timeout() {
  double vendor = number_setting("HCCL_CONNECT_TIMEOUT", 120);
  REQUIRE(vendor >= 120 && vendor <= 7200, kHcclParameter,
          "HCCL_CONNECT_TIMEOUT is %g, outside 120 to 7200", vendor);
  return number_setting("CANN_DOUBLE_CONNECT_TIMEOUT", vendor + 20);
}

std::shared_ptr<Communicator> prepare(u32 size, u32 rank, u64 id, Config config, Handle* result,
                                      std::string details) {
  REQUIRE(result, kHcclNull, "the result is null");
  REQUIRE(rank < size && size <= 32768, kHcclParameter, "there is no rank %u of %u", rank, size);
  auto made = std::make_shared<Communicator>();
  made->device = current_context()->device;
  made->rank = rank;
  made->id = id;
  made->name = config.count("name") ? config["name"] : format("group_%zx", id);
  made->deterministic =
      config.count("deterministic") ? config["deterministic"] != "0" : deterministic_by_default();
  if (config.count("buffer_name"))
    made->named_buffer = buffer_named(made->device, config["buffer_name"]);
  made->connect_seconds = connect_timeout();
  made->execution_seconds = config.count("exec_timeout") && !machine().is_950
                                ? std::stod(config["exec_timeout"])
                                : number_setting("HCCL_EXEC_TIMEOUT", 1836);
  REQUIRE(!config.count("name") || !device_at(made->device).communicator_names.count(made->name),
          kHcclParameter, "a communicator is named '%s' already", made->name.c_str());
  for (auto& [name, value] : config) details += " " + name + "=" + value;
  note(format("rank=%u size=%u device=%d", rank, size, made->device) + details);
  return made;
}

Handle finish(std::shared_ptr<Communicator> made) {
  made->aborts = device_at(made->device).aborts;
  device_at(made->device).communicator_names.insert(made->name);
  communicators.insert(made);
  return publish(made);
}

void join(u32 size, u32 rank, u64 key, const Config& config, Handle* result,
          const std::string& details) {
  DeviceTurn turn;
  auto made = prepare(size, rank, key, config, result, details);
  made->mesh = std::make_shared<Mesh>(key, size, rank, after(made->connect_seconds));
  // Nobody leaves before everybody has stopped listening, so the key is free for the next group.
  std::vector<Letter> hellos;
  for (u32 peer = 0; peer < size; ++peer) {
    made->members.push_back(peer);
    if (peer != rank) hellos.push_back({peer, Lane::kHello, std::to_string(size)});
  }
  for (auto& hello : made->meet(hellos)) {
    REQUIRE(hello.text == hellos[0].text, kHcclParameter, "rank %u counts %s ranks", hello.peer,
            hello.text.c_str());
  }
  *result = finish(made);
}

void join_root(u32 size, const RootInfo* root, u32 rank, const Config& config, Handle* result) {
  static auto& used = *new std::set<std::pair<u64, u32>>;
  REQUIRE(root, kHcclNull, "the root info is null");
  REQUIRE(root->magic == kRootMagic && root->end_magic == kRootMagic, kHcclParameter,
          "the root info is not the 4108 bytes of HcclGetRootInfo");
  u64 key = root->key;
  REQUIRE(!used.count({key, rank}), kHcclParameter, "a root info makes one communicator");
  join(size, rank, key, config, result, "");
  used.insert({key, rank});
}

void join_table(const char* path, u32 rank, const Config& config, Handle* result) {
  REQUIRE(path, kHcclNull, "the path is null");
  auto table = read_json(path, kHcclFile);
  auto ranks = json_numbers(table, "rank_id");
  for (int id = 0; id < std::ssize(ranks); ++id) {
    REQUIRE(std::count(ranks.begin(), ranks.end(), id) == 1, kHcclParameter,
            "%s does not have rank_id %d once", path, id);
  }
  auto count = [&](const char* key) { return json_numbers(table, key).size(); };
  bool is_one_pod = table.find("\"1.2\"") != table.npos && count("super_pod_id") <= 1;
  REQUIRE(count("device") <= 1 || is_one_pod || count("device_ip") == ranks.size(), kHcclParameter,
          "%s lacks a device_ip, which only servers of one super pod can do without", path);
  join(ranks.size(), rank, hash_of(table), config, result, format(" rank_table=%s", path));
}

std::shared_ptr<Communicator> asked_about(Handle handle) {
  note();
  return find_communicator(handle);
}

std::string describe(const Communicator& communicator) {
  return format("rank=%u name=%s", communicator.rank, communicator.name.c_str());
}

}  // namespace

API HcclGetRootInfo(RootInfo* root) {
  return serve(__func__, [&] {
    current_context();
    REQUIRE(root, kHcclNull, "the root info is null");
    u64 key;
    if (getrandom(&key, sizeof key, 0) < 0) fail(kHcclSyscall, "getrandom: %m");
    *root = {kRootMagic, key, {}, kRootMagic};
    note();
  });
}

API HcclCommInitRootInfo(u32 size, const RootInfo* root, u32 rank, Handle* result) {
  return serve(__func__, [&] { join_root(size, root, rank, {}, result); });
}

API HcclCommInitRootInfoConfig(u32 size, const RootInfo* root, u32 rank, const char* config,
                               Handle* result) {
  return serve(__func__, [&] { join_root(size, root, rank, read_config(config), result); });
}

API HcclCommInitClusterInfo(const char* path, u32 rank, Handle* result) {
  return serve(__func__, [&] { join_table(path, rank, {}, result); });
}

API HcclCommInitClusterInfoConfig(const char* path, u32 rank, const char* config, Handle* result) {
  return serve(__func__, [&] { join_table(path, rank, read_config(config), result); });
}

API HcclCreateSubCommConfig(Handle* global, u32 size, const u32* ranks, u64 id, u32 rank,
                            const char* bytes, Handle* result) {
  return serve(__func__, [&] {
    DeviceTurn turn;
    auto parent = usable_communicator(DEREF(global));
    REQUIRE(!parent->is_split, kHcclParameter, "a sub-communicator cannot be split");
    if (!ranks && id == kUnset) return note("member=0");
    REQUIRE(ranks, kHcclNull, "the ranks are null");
    Config config = read_config(bytes);
    bool named = config.count("name");
    REQUIRE(named || !parent->unnamed_split_ids.count(id), kHcclParameter, "the id %zu is taken",
            id);
    REQUIRE(rank < size && ranks[rank] == parent->rank, kHcclParameter,
            "entry %u of the ranks is not this rank", rank);
    auto details = format(" id=%zu ranks=", id);
    for (u32 i = 0; i < size; ++i) {
      REQUIRE(ranks[i] < parent->size() && std::count(ranks, ranks + size, ranks[i]) == 1,
              kHcclParameter, "rank %u is repeated or not in the parent", ranks[i]);
      details += format(i ? ",%u" : "%u", ranks[i]);
    }
    u64 key = hash_of(details + (named ? config["name"] : ""));
    auto made = prepare(size, rank,
                        hash_of(format("%zu %zu %zu", parent->id, key, parent->mesh->splits[key])),
                        config, result, details);
    ++parent->mesh->splits[key];
    made->mesh = parent->mesh;
    made->members.assign(ranks, ranks + size);
    made->is_split = true;
    if (!named) {
      made->parent = parent;
      parent->unnamed_split_ids.insert(made->split_id = id);
    }
    *result = finish(made);
  });
}

API HcclCommDestroy(Handle handle) {
  return serve(__func__, [&] {
    current_context();
    auto communicator = find_communicator(handle);
    if (communicator->synchronizing || (communicator->queued && !communicator->connecting)) {
      note(describe(*communicator) + " busy=1");
      fail(kHcclAgain, "the communicator is busy");
    }
    note(describe(*communicator));
    communicator->destroyed = true;
    device_at(communicator->device).communicator_names.erase(communicator->name);
    if (auto parent = communicator->parent.lock())
      parent->unnamed_split_ids.erase(communicator->split_id);
    retire(handle);
    communicators.erase(communicator);
    communicator->named_buffer = nullptr;
    announce();
    u64 aborts = device_at(communicator->device).aborts;
    wait([&] { return !communicator->connecting; });
    auto microseconds = 1e6 * number_setting("CANN_DOUBLE_DESTROY_TIME", 0.001);
    {
      Unlocked unlocked;
      usleep(microseconds);
    }
    REQUIRE(aborts == device_at(communicator->device).aborts, kHcclUnavailable,
            "aclrtDeviceTaskAbort walked the list of communicators while one was being destroyed");
  });
}

API HcclSetConfig(int key, int value) {
  return serve(__func__, [&] {
    DeviceTurn turn;
    REQUIRE(key == 0 && value >= 0 && value <= 2, kHcclParameter, "setting %d cannot be %d", key,
            value);
    note(format("deterministic=%d", value));
    if (getenv("HCCL_DETERMINISTIC")) return;
    deterministic_by_call = value;
    if (is_old_release()) return;
    for (auto& communicator : communicators) {
      if (communicator->device == current_context()->device) communicator->deterministic = value;
    }
  });
}

API HcclCommSuspend(Handle handle) {
  return serve(__func__, [&] {
    auto communicator = find_communicator(handle);
    REQUIRE(!machine().is_950, kHcclUnsupported, "this product cannot suspend");
    communicator->suspended_by_call = true;
    note(describe(*communicator));
  });
}

API HcclCommResume(Handle handle) {
  return serve(__func__, [&] {
    auto communicator = find_communicator(handle);
    u64 aborts = device_at(communicator->device).aborts;
    REQUIRE(communicator->aborts != aborts, kHcclParameter,
            "resume comes after aclrtDeviceTaskAbort");
    communicator->aborts = aborts;
    communicator->suspended_by_call = communicator->link_failed = false;
    communicator->async_error = 0;
    communicator->links.clear();
    ++communicator->resumes;
    note(describe(*communicator));
  });
}

API HcclGetRankSize(Handle communicator, u32* size) {
  return serve(__func__, [&] { DEREF(size) = asked_about(communicator)->size(); });
}

API HcclGetRankId(Handle communicator, u32* rank) {
  return serve(__func__, [&] { DEREF(rank) = asked_about(communicator)->rank; });
}

API HcclGetCommName(Handle communicator, char* name) {
  return serve(__func__, [&] { strcpy(&DEREF(name), asked_about(communicator)->name.c_str()); });
}

API HcclGetCommAsyncError(Handle communicator, int* result) {
  return serve(__func__, [&] {
    if (machine().is_950) fail(kHcclUnsupported, "this product reports no asynchronous errors");
    DEREF(result) = asked_about(communicator)->async_error;
  });
}

extern "C" u32 HcclGetCommConfigCapability() {
  return number_setting("CANN_DOUBLE_HCCL_CAPABILITY", 12);
}

extern "C" const char* HcclGetErrorString(int code) {
  static constexpr const char* kTexts[] = {"no error",
                                           "parameter error",
                                           "null pointer",
                                           "memory error",
                                           "internal error",
                                           "not supported",
                                           "not found",
                                           "unavailable",
                                           "system call failed",
                                           "timeout",
                                           "cannot open a file",
                                           "TCP connect failed",
                                           "RoCE connect failed",
                                           "TCP transfer failed",
                                           "RoCE transfer failed",
                                           "runtime error",
                                           "driver error",
                                           "profiling error",
                                           "CCE error",
                                           "network error",
                                           "try again",
                                           "remote error",
                                           "suspended",
                                           "retry failed",
                                           "out of memory"};
  return code >= 0 && code < std::ssize(kTexts) ? kTexts[code] : "unknown error";
}

}  // namespace fake
