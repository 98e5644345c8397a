#include "distributed/progress/rank_state.h"

namespace npu::watchdog {

std::vector<int> pack_ranks(const std::vector<int>& ranks) {
  std::vector<int> runs;
  for (size_t first = 0, end = 0; first < ranks.size(); first = end) {
    const int step = first + 1 < ranks.size() ? ranks[first + 1] - ranks[first] : 1;
    for (end = first + 1; end < ranks.size() && ranks[end] - ranks[end - 1] == step;) ++end;
    runs.insert(runs.end(), {ranks[first], step, static_cast<int>(end - first)});
  }
  return runs;
}

}  // namespace npu::watchdog
