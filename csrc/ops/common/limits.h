// Limits of a card's kernels, which the cann driver keeps to and strict mode enforces.
#pragma once

#include <cstdint>

namespace npu::ops {

inline constexpr int64_t kMostDimensions = 8;
inline constexpr int64_t kMostHeads = 256, kLargestHead = 768;  // Of attention.

}  // namespace npu::ops
