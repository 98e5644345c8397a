#include "ops/host/launch.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include "core/memory/allocator.h"
#include "ops/host/replay_output_allocator.h"

namespace npu::ops {
namespace {

thread_local const Launch* running = nullptr;

class KernelAllocator final : public c10::Allocator {
 public:
  KernelAllocator() {
    ordinary_ = c10::GetCPUAllocator();
    c10::SetCPUAllocator(this, /*priority=*/UINT8_MAX);
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (running == nullptr || bytes == 0) return ordinary_->allocate(bytes);
    if (ReplayOutputAllocator* allocator = ReplayOutputAllocator::active())
      return allocator->allocate(bytes, *ordinary_);
    const c10::Stream stream = running->stream();
    // Signal handlers may run while this waits, and their tensors are not the kernel's.
    const auto resume =
        c10::make_scope_exit([launch = std::exchange(running, nullptr)] { running = launch; });
    void* data = allocator().allocate_scratch(bytes, stream);
    c10::DataPtr scratch(data, data, release, c10::kCPU);
    // Since the launch began, another thread may have queued work on this block and freed it.
    if (!driver_stream(stream).query()) wait_until_idle(stream);
    return scratch;
  }

  // oneDNN allocates raw pointers, and frees them on any thread, inside a launch or not.
  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

 private:
  static void release(void* data) {
    if (const ReplayOutputAllocator* allocator = ReplayOutputAllocator::active();
        allocator && allocator->has_lent(data))
      return;
    if (!allocator().free(data)) ordinary_->raw_deallocate(data);
  }

  static inline c10::Allocator* ordinary_ = nullptr;
};

c10::Stream idle_stream(DeviceIndex device) {
  kernel_allocator();
  const c10::Stream stream = current_stream(device);
  wait_until_idle(stream);
  return stream;
}

}  // namespace

c10::Allocator& kernel_allocator() {
  static auto& instance = *new KernelAllocator;
  return instance;
}

Launch::Launch(DeviceIndex device, std::string_view name)
    : stream_(idle_stream(device)),
      below_autograd_(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                      c10::autocast_dispatch_keyset),
      outer_(std::exchange(running, this)),
      traced_(trace::Work::kHostKernel, name, stream_) {}

bool Launch::is_running() {
  return running != nullptr;
}

Launch::~Launch() {
  running = outer_;
}

}  // namespace npu::ops
