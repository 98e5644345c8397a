// A sparse tensor is a few dense ones, so it can be shown to a CPU kernel as they can.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace npu::ops {

using ConvertMember = c10::function_ref<at::Tensor(const at::Tensor&)>;

bool is_sparse(const c10::TensorImpl& tensor);
// Gives `to` the sizes of `from`, and its indices and values as `convert` makes them.
void mirror_sparse(c10::TensorImpl& from, c10::TensorImpl& to, ConvertMember convert);
// As that, into a new tensor.
at::Tensor sparse_alias(c10::TensorImpl& model, c10::Device device, ConvertMember convert);

}  // namespace npu::ops
