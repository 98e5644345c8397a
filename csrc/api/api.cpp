// What the installed headers declare. They are a promise, so they show none of our types.
#include <unistd.h>

#include "api/torch_npu/hccl.h"
#include "core/runtime/errors.h"
#include "core/runtime/stream.h"
#include "distributed/backend/deadline_thread.h"
#include "distributed/backend/process_group.h"
#include "driver/api/choice.h"
#include "driver/cann/runtime/stream.h"
#include "install.h"

namespace torch_npu {
namespace {

using npu::Code;

// The main thread's own objects go first at exit, while the vendor's static ones are still there.
struct Finalizer {
  ~Finalizer() {
    finalize_npu();
    npu::finalize();
  }
};

void install_once() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (c10::is_privateuse1_backend_registered() && c10::get_privateuse1_backend() == "npu") return;
  const auto [name, remark] = npu::driver::choose();
  name == "host" ? npu::install_host_driver(remark) : npu::install_cann_driver(remark);
  std::atexit(finalize_npu);
  if (gettid() == getpid()) thread_local const Finalizer finalizer;
}

}  // namespace

void init_npu(c10::DeviceIndex index) {
  install_once();
  npu::set_device(index);
}

void init_npu(const std::string& device) {
  install_once();  // Until then PyTorch does not know the name.
  init_npu(c10::Device(device));
}

void init_npu(c10::Device device) {
  if (!device.is_privateuseone())
    npu::raise(npu::framework_error(Code::kValue, "Expected an npu device, but got ", device, "."));
  init_npu(device.index());
}

void finalize_npu() {
  npu::hccl::finish_all_groups(/*drain=*/true);
}

std::string driver_name() {
  return npu::with_torch_errors([] { return npu::chosen_driver().name(); });
}

c10::DeviceIndex device_count() {
  driver_name();
  return static_cast<c10::DeviceIndex>(std::min<int>(npu::inventory().count, npu::kMaxDevices));
}

void synchronize(c10::DeviceIndex index) {
  c10::impl::getDeviceGuardImpl(npu::kNpu)->synchronizeDevice(npu::checked_index(index));
}

c10::Stream current_stream(c10::DeviceIndex index) {
  return npu::current_stream(npu::checked_index(index));
}

void* acl_stream(c10::Stream stream) {
  if (stream.device_type() != npu::kNpu)
    npu::raise(npu::framework_error(Code::kValue, "Expected an npu stream, but got ", stream, "."));
  auto* found = dynamic_cast<npu::cann::Stream*>(&npu::driver_stream(stream));
  if (found == nullptr) {
    npu::raise(npu::framework_error(Code::kNotSupported, "The host driver has no aclrtStream. ",
                                    "Register a CPU kernel, which it runs on device memory."));
  }
  void* handle = stream.native_handle();  // In a capture, not the driver's stream's own.
  found->device().bind();
  return handle;
}

c10::intrusive_ptr<c10d::Backend> create_hccl_group(const c10::intrusive_ptr<c10d::Store>& store,
                                                    int rank, int size,
                                                    std::chrono::milliseconds timeout) {
  npu::initialize();
  npu::hccl::Options options;
  options.timeout = timeout;
  return c10::make_intrusive<npu::hccl::ProcessGroupHCCL>(store, rank, size, options);
}

}  // namespace torch_npu
