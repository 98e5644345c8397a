#pragma once

#include "core/call.h"

namespace fake {

// For the kernels that do not check their indices. They go on, here with the first element, and
// only the double's own output tells.
inline i64 unchecked_index(i64 index, i64 size) {
  if (index >= 0 && index < size) return index;
  report_refusal("a kernel",
                 {kVectorCoreFault, format("the index %ld is not below %ld", index, size)});
  return 0;
}

}  // namespace fake
