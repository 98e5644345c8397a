#include "util/text.h"

#include <algorithm>

namespace npu {

std::string name_ranks(std::span<const int> ranks) {
  constexpr size_t kMostListed = 16;
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < std::min(ranks.size(), kMostListed); ++i) {
    text += concat(i == 0 ? "" : ", ", ranks[i]);
  }
  if (ranks.size() > kMostListed) text += concat(" and ", ranks.size() - kMostListed, " more");
  return text;
}

}  // namespace npu
