// What the host knows of an integer tensor from the operator that made it, such as that the indices
// from `sort` are in range. On a card it saves the launches that would check them.
//
// Operators, copies and collectives that write to a storage forget it. It serves for nothing but
// checks, since a write through a pointer may go unseen. Any thread may call.
#pragma once

#include <ATen/core/Tensor.h>

namespace npu::ops {

struct KnownValues {
  int64_t lowest, highest;
  // These two hold only for the tensor as it was made, and not for other views of it.
  std::optional<int64_t> largest_total = std::nullopt;
  bool is_ascending = false;
};

// The tensor must be new, and is returned.
const at::Tensor& remember_values(const at::Tensor& tensor, const KnownValues& values);
// Before the tensor is written to.
void forget_values(const at::Tensor& tensor);
std::optional<KnownValues> known_values(const at::Tensor& tensor);

// Whether each value is known to be in [begin, end).
bool is_known_within(const at::Tensor& tensor, int64_t begin, int64_t end);

}  // namespace npu::ops
