#pragma once

#include <cstdint>

namespace npu {

// Random state as on a card, from which each operator derives its numbers.
struct RandomPosition {
  uint64_t seed;
  uint64_t offset;
};

}  // namespace npu
