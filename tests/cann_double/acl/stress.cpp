// The stress tests check their arguments, and pass unless an error is injected.
#include "core/device.h"
#include "hccl/communicator.h"

namespace fake {
namespace {

struct Workspace {
  void* address;
  u64 size;
  char reserved[64];
};

struct CoreTest {
  int mode;
  Workspace workspace;
};

void check_workspace(int device, const Workspace& workspace) {
  REQUIRE(current_context()->device == device, kWrongContext, "this thread is not on device %d",
          device);
  REQUIRE(workspace.size, kParameter, "the workspace is empty");
  for (char byte : workspace.reserved) REQUIRE(!byte, kParameter, "a reserved byte is not 0");
  // Only the ends, so that gigabytes stay unbacked.
  Uses uses;
  device_memory(workspace.address, 1, device, uses);
  device_memory(static_cast<char*>(workspace.address) + workspace.size - 1, 1, device, uses);
  REQUIRE(uses[0]->reservation == uses[1]->reservation, kParameter, "the workspace is too short");
  note(format("device=%d workspace=%zu", device, workspace.size));
}

}  // namespace

API AmlAicoreDetectOnline(int device, const CoreTest* test) {
  return serve(__func__, [&] {
    REQUIRE(DEREF(test).mode == 0 || test->mode == 1, kParameter, "there is no mode %d",
            test->mode);
    check_workspace(device, test->workspace);
  });
}

API AmlP2PDetectOnline(int device, Handle communicator, const Workspace* workspace) {
  return serve(__func__, [&] {
    REQUIRE(find<Communicator>(communicator)->device == device, kParameter,
            "the communicator is of another device");
    check_workspace(device, DEREF(workspace));
  });
}

API StressDetect(int device, void* workspace, size_t size) {
  return serve(__func__, [&] { check_workspace(device, {workspace, size, {}}); });
}

}  // namespace fake
