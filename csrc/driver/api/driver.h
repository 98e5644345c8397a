// The seam's entry point. Nothing under driver/ includes a torch header.
#pragma once

#include <memory>
#include <string>

#include "driver/api/communicator.h"
#include "driver/api/operator_controls.h"
#include "driver/api/runtime.h"

namespace npu::driver {

struct Inventory {
  int count;
  std::string problem;  // Why there are fewer devices than the user may expect, if so.
};

class Driver {
 public:
  virtual ~Driver() = default;

  // "host" or "cann". Throws, with the reason, if there is no driver.
  virtual std::string name() const = 0;
  // Starts no thread and opens no device, so it is safe before a fork.
  virtual Inventory inventory() const = 0;
  // At most once per index. The device must outlive all that it creates.
  virtual std::unique_ptr<Device> open(int index) = 0;
  // The device to use if a call that names none needs one, and none is open. Opens nothing.
  virtual void prefer(int /*index*/) {}
  // The last call, as the process exits. It waits for no queued work, and must not throw.
  virtual void finalize() {}

  // Of CANN, RUNTIME, COMPILER, HCCL, TOOLKIT, OPP, OPP_KERNEL or DRIVER; empty if unknown. It is
  // asked for on import, so it must be as cheap and safe as inventory(), and must not throw.
  virtual std::string version(const std::string& /*component*/) const { return ""; }
  virtual OperatorControls& operator_controls() {
    static OperatorControls none;
    return none;
  }

  // Host memory that streams can copy to and from while the caller goes on.
  virtual void* allocate_pinned(size_t bytes) = 0;
  virtual void free_pinned(void* memory) = 0;
  // Makes the caller's own memory such, from the start of a page.
  virtual void register_pinned(void* memory, size_t bytes) = 0;
  virtual void unregister_pinned(void* memory) = 0;

  // Called by all members when their group is made, which may be before its device is known.
  virtual std::unique_ptr<Communicator> create_communicator(const GroupSpec& spec) = 0;
};

}  // namespace npu::driver
