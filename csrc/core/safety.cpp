#include "core/safety.h"

#include "core/allocator.h"
#include "core/errors.h"

namespace npu {
namespace {

const void* allocation_of(const at::Tensor& tensor) {
  if (!tensor.is_privateuseone() || !tensor.has_storage()) return nullptr;
  return tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
}

}  // namespace

bool is_safe(const at::Tensor& tensor) {
  return allocator().is_safe(allocation_of(tensor));
}

void mark_safe(const at::Tensor& tensor) {
  allocator().mark_safe(allocation_of(tensor));
}

void refuse_unsafe(const at::Tensor& tensor, std::string_view reader) {
  if (is_safe(tensor)) return;
  raise(framework_error(Code::kValue, "There is unsafe data in an input of ", reader,
                        ": the tensor of size ", tensor.sizes(), " is from before the recovery of ",
                        tensor.device(), ". Overwrite it, as with copy_(), or vouch for it with ",
                        "torch_npu.npu._recovery.update_npu_tensor_to_safe()."));
}

}  // namespace npu
