// Random numbers in a graph. A capture leaves each generator alone, and counts on a placeholder
// whose offsets say "so far past where the generator will be when a replay starts".
#pragma once

#include <ATen/core/Generator.h>

#include <deque>

#include "core/runtime/random_position.h"

namespace npu {

class GraphRng {
 public:
  // While capturing. The reference stays valid.
  RandomPosition& placeholder_for(c10::GeneratorImpl& generator, uint64_t seed);
  // Whether two offsets are of one placeholder, and so of one generator in one capture.
  static bool are_related(uint64_t offset, uint64_t other);

  // At the start of a replay: moves each generator past all that the graph draws from it.
  void advance();
  // What a placeholder's position means in this replay.
  RandomPosition resolve(RandomPosition captured) const;

 private:
  struct Source {
    at::Generator generator;
    RandomPosition placeholder;
    RandomPosition start{};
  };

  std::deque<Source> sources_;
};

}  // namespace npu
