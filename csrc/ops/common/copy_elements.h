#pragma once

#include <ATen/core/Tensor.h>

namespace npu::ops {

// A few kernels may write to an expanded tensor, and copy_ may not.
inline void copy_elements(at::Tensor to, at::Tensor from) {
  for (int64_t dim = 0; dim < to.dim(); ++dim) {
    if (to.stride(dim) != 0 || to.size(dim) < 2) continue;
    to = to.narrow(dim, 0, 1);
    from = from.narrow(dim, 0, 1);
  }
  to.copy_(from);
}

}  // namespace npu::ops
