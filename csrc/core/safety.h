// Tensors whose contents are in doubt after a recovery. The mark is of the whole storage.
#pragma once

#include <ATen/core/Tensor.h>

namespace npu {

// True of a tensor on any other kind of device.
bool is_safe(const at::Tensor& tensor);
void mark_safe(const at::Tensor& tensor);
// `reader` names the operation that is about to read it.
void refuse_unsafe(const at::Tensor& tensor, std::string_view reader);

}  // namespace npu
