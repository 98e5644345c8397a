// What the device lacks. The dispatcher's own error would be a page about build options.
#include "core/runtime/errors.h"
#include "ops/registration.h"

namespace npu::ops {
namespace {

void refuse_sparse(const c10::OperatorHandle& op, torch::jit::Stack*) {
  raise(ops_error(Code::kNotSupported, "This driver has no sparse tensors, but ",
                  op.operator_name(), " was asked for one. Keep it on the CPU."));
}

void refuse_kind(const c10::OperatorHandle& op, torch::jit::Stack*) {
  raise(ops_error(Code::kNotSupported, "The NPU has no quantized or strided nested tensors, but ",
                  op.operator_name(), " was asked for one. Keep it on the CPU."));
}

// Only nn.TransformerEncoder asks, in evaluation, and on a yes it goes on to nested tensors.
bool can_nest(const at::Tensor&, const at::Tensor&) {
  return false;
}

}  // namespace

void register_refusals(bool has_sparse) {
  using c10::DispatchKey;
  using torch::CppFunction;
  for (auto key : {DispatchKey::SparsePrivateUse1, DispatchKey::SparseCsrPrivateUse1}) {
    if (!has_sparse)
      open_library("_", key).fallback(CppFunction::makeFromBoxedFunction<refuse_sparse>());
  }
  for (auto key : {DispatchKey::NestedTensorPrivateUse1, DispatchKey::QuantizedPrivateUse1}) {
    open_library("_", key).fallback(CppFunction::makeFromBoxedFunction<refuse_kind>());
  }
  open_library("aten").impl("_nested_tensor_from_mask_left_aligned", TORCH_FN(can_nest));
}

}  // namespace npu::ops
