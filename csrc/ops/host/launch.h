// The scope in which every host kernel runs, on its caller's thread.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "core/runtime/stream.h"
#include "profiler/trace.h"

namespace npu::ops {

// Waits for the device's current stream. Until it ends, what ATen allocates "on the CPU" on this
// thread is scratch memory of the device, and calls go straight to the CPU's kernels.
class Launch {
 public:
  // A profiler shows it as the kernel `name`.
  Launch(DeviceIndex device, std::string_view name);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();

  c10::Stream stream() const { return stream_; }
  // Whether this thread is inside one.
  static bool is_running();

 private:
  const c10::Stream stream_;
  const c10::impl::ExcludeDispatchKeyGuard below_autograd_;
  const Launch* const outer_;
  const trace::Scope traced_;
};

// PyTorch's CPU allocator from the first launch on. Outside a launch it passes calls through.
c10::Allocator& kernel_allocator();

}  // namespace npu::ops
