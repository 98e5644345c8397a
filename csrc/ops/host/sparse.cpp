#include "ops/host/sparse.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/DeviceGuard.h>

namespace npu::ops {

bool is_sparse(const c10::TensorImpl& tensor) {
  return tensor.is_sparse() || tensor.is_sparse_compressed();
}

void mirror_sparse(c10::TensorImpl& from, c10::TensorImpl& to, ConvertMember convert) {
  if (from.is_sparse()) {
    const auto& source = static_cast<at::SparseTensorImpl&>(from);
    auto& target = static_cast<at::SparseTensorImpl&>(to);
    target.raw_resize_(source.sparse_dim(), source.dense_dim(), source.sizes());
    target.set_indices_and_values_unsafe(convert(source.indices()), convert(source.values()));
    target.set_coalesced(source.coalesced());
  } else {
    const auto& source = static_cast<at::SparseCsrTensorImpl&>(from);
    static_cast<at::SparseCsrTensorImpl&>(to).set_member_tensors(
        convert(source.compressed_indices()), convert(source.plain_indices()),
        convert(source.values()), source.sizes());
  }
}

at::Tensor sparse_alias(c10::TensorImpl& model, c10::Device device, ConvertMember convert) {
  const c10::DeviceGuard guard(device);  // The constructors use the current device.
  const c10::DispatchKeySet keys(c10::computeDispatchKey(std::nullopt, model.layout(), device));
  at::Tensor alias = model.is_sparse()
                         ? at::detail::make_tensor<at::SparseTensorImpl>(keys, model.dtype())
                         : at::detail::make_tensor<at::SparseCsrTensorImpl>(
                               keys, device, model.layout(), model.dtype());
  mirror_sparse(model, *alias.unsafeGetTensorImpl(), convert);
  return alias;
}

}  // namespace npu::ops
