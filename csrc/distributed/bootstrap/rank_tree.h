// The tree along which a group's ranks speak for each other. rank/tree.py in the watchdog has the
// same one.
//
// Written in base 8, a rank's parent is the rank with its lowest digit that is not 0 set to 0. So
// each rank speaks for a run of ranks from itself on, and with 8 on a node the first speaks for it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace npu::hccl {

struct RankTree {
  static constexpr int kRadix = 8;

  // Not of rank 0.
  static int parent(int rank) { return static_cast<int>(rank - rank % (kRadix * stride(rank))); }

  // How many ranks it speaks for, itself included.
  int span(int rank) const {
    return rank == 0 ? size : static_cast<int>(std::min<int64_t>(stride(rank), size - rank));
  }

  // Its children in ascending order, with those of equal height together.
  std::vector<std::vector<int>> levels(int rank) const {
    std::vector<std::vector<int>> all;
    for (int64_t step = 1; step < span(rank); step *= kRadix) {
      std::vector<int>& level = all.emplace_back();
      for (int64_t at = step; at < std::min<int64_t>(kRadix * step, span(rank)); at += step)
        level.push_back(static_cast<int>(rank + at));
    }
    return all;
  }

  int size;

 private:
  static int64_t stride(int rank) {
    int64_t step = 1;
    while (rank % (kRadix * step) == 0) step *= kRadix;
    return step;
  }
};

}  // namespace npu::hccl
