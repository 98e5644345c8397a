// The dump calls check their order and their file. Nothing is dumped.
#include "core/device.h"
#include "core/files.h"

namespace fake {
namespace {

bool dump_open = false;

void require_dump(bool open) {
  require_initialised();
  REQUIRE(!machine().dumps_from_init, kParameter, "aclInit's config has enabled dumping");
  REQUIRE(dump_open == open, kParameter, "aclmdlInitDump %s",
          open ? "comes first" : "was called already");
}

}  // namespace

API aclmdlInitDump() {
  return serve(__func__, [&] {
    require_dump(false);
    dump_open = true;
    note();
  });
}

API aclmdlSetDump(const char* path) {
  return serve(__func__, [&] {
    require_dump(true);
    read_json(&DEREF(path), 100000);
    note(format("path=%s", path));
  });
}

API aclmdlFinalizeDump() {
  return serve(__func__, [&] {
    require_dump(true);
    dump_open = false;
    note();
  });
}

}  // namespace fake
