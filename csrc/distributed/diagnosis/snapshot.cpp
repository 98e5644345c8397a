#include "distributed/diagnosis/snapshot.h"

#include "driver/error.h"

namespace npu::diagnosis {

std::vector<int> pack_ranks(const std::vector<int>& ranks) {
  std::vector<int> runs;
  for (size_t first = 0, end = 0; first < ranks.size(); first = end) {
    const int step = first + 1 < ranks.size() ? ranks[first + 1] - ranks[first] : 1;
    for (end = first + 1; end < ranks.size() && ranks[end] - ranks[end - 1] == step;) ++end;
    runs.insert(runs.end(), {ranks[first], step, static_cast<int>(end - first)});
  }
  return runs;
}

std::vector<int> unpack_ranks(const std::vector<int>& runs) {
  constexpr int64_t kMostRanks = 1 << 20;
  std::vector<int> ranks;
  for (size_t i = 0; i + 2 < runs.size(); i += 3) {
    for (int64_t each = 0; each < runs[i + 2]; ++each) {
      const int64_t rank = runs[i] + each * runs[i + 1];
      if (rank < 0 || rank >= kMostRanks || std::ssize(ranks) == kMostRanks) {
        throw dist_error(Code::kValue, "Malformed snapshot: ranks go from 0 to ", kMostRanks - 1,
                         ".");
      }
      ranks.push_back(static_cast<int>(rank));
    }
  }
  return ranks;
}

Incident without_evidence(Incident incident) {
  incident.evidence.ranks.clear();
  return incident;
}

}  // namespace npu::diagnosis
