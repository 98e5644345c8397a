// Dropout masks: one bit for each element, lowest first, set where it is kept.
#pragma once

#include "aclnn/view.h"

namespace fake {

inline void expect_mask(const View& mask, i64 elements) {
  expect_types(types(kU8), {mask});
  expect_shape({static_cast<i64>(round_up(elements, 128) / 8)}, {mask});
}

inline bool is_kept(const Integers& mask, i64 element) {
  return mask[element / 8] >> element % 8 & 1;
}

}  // namespace fake
