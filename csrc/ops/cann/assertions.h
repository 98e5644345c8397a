// Checks of values that only the device sees. They do not make the host wait.
#pragma once

#include "ops/cann/call.h"

namespace npu::ops::aclnn {

// If an element of this tensor of bool is true when the current stream gets there, the device fails
// with the message, before anything that is enqueued later can be read.
void assert_none(const Tensor& failures, const std::string& message);

// Asserts that the indices are in [begin, end), or are the one that is ignored. Returns them with
// the others moved into that range, so that no kernel strays from its tensors meanwhile.
Tensor checked_indices(const Call& call, const Tensor& indices, int64_t begin, int64_t end,
                       std::optional<int64_t> ignored = std::nullopt);

}  // namespace npu::ops::aclnn
