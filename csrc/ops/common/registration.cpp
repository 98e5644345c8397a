#include "ops/registration.h"

#include <deque>

namespace npu::ops {

std::vector<c10::OperatorHandle> composite_operators() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> found;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op &&
        (op->hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) ||
         op->hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional))) {
      found.push_back(*op);
    }
  }
  return found;
}

void register_kernel(const c10::OperatorName& name, c10::DispatchKey key,
                     const c10::KernelFunction& kernel) {
  static auto& registrations = *new std::deque<c10::RegistrationHandleRAII>;
  registrations.push_back(c10::Dispatcher::singleton().registerImpl(name, key, kernel, std::nullopt,
                                                                    nullptr, "torch_npu"));
}

void register_common_operators(DeviceCopy device_copy, bool has_sparse) {
  register_copy(device_copy);
  register_recurrent_cells();
  register_sync_batch_norm();
  register_refusals(has_sparse);
  register_autocast();
}

}  // namespace npu::ops
