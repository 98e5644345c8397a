// What the host knows of an integer tensor from the operator that made it, such as that the indices
// from `sort` are in range. It saves the launches that would check them.
//
// It serves for nothing else, because a write that PyTorch does not count, such as a collective's,
// leaves it in place. Any thread may call.
#pragma once

#include "ops/cann/launch.h"

namespace npu::ops::aclnn {

struct KnownValues {
  int64_t lowest, highest;
  // These two hold only for the tensor as it was made, and not for other views of it.
  std::optional<int64_t> largest_total = std::nullopt;
  bool is_ascending = false;
};

// The tensor must be new, and is returned.
const Tensor& remember_values(const Tensor& tensor, const KnownValues& values);
// Before the tensor is written to.
void forget_values(const Tensor& tensor);
std::optional<KnownValues> known_values(const Tensor& tensor);

// Whether each value is known to be in [begin, end).
bool is_known_within(const Tensor& tensor, int64_t begin, int64_t end);

}  // namespace npu::ops::aclnn
