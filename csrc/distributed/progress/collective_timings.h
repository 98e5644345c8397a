// The latest timings of a group's collectives, for finding stragglers. A training step may have one
// collective or hundreds, so they are summed in blocks of several sizes.
#pragma once

#include <algorithm>
#include <array>
#include <deque>

#include "distributed/progress/rank_state.h"
#include "driver/api/runtime.h"

namespace npu::hccl {

class CollectiveTimings {
 public:
  // For each collective, in order.
  void add(driver::Timeout work, driver::Timeout wait) {
    ++count_;
    for (Scale& scale : scales_) {
      scale.work += work;
      scale.wait += wait;
      if (count_ % scale.block != 0) continue;
      keep(scale.work_us, std::exchange(scale.work, {}));
      keep(scale.wait_us, std::exchange(scale.wait, {}));
    }
  }

  std::vector<watchdog::Timings> describe() const {
    std::vector<watchdog::Timings> all;
    for (const Scale& scale : scales_) {
      all.push_back({scale.block,
                     count_ / scale.block,
                     {scale.work_us.begin(), scale.work_us.end()},
                     {scale.wait_us.begin(), scale.wait_us.end()}});
    }
    return all;
  }

 private:
  static constexpr size_t kBlocksKept = 64;

  struct Scale {
    int block;
    driver::Timeout work{}, wait{};
    std::deque<int> work_us{}, wait_us{};
  };

  static void keep(std::deque<int>& latest, driver::Timeout time) {
    if (latest.size() == kBlocksKept) latest.pop_front();
    latest.push_back(static_cast<int>(std::clamp<int64_t>(time.count() / 1000, 0, INT32_MAX)));
  }

  int64_t count_ = 0;
  std::array<Scale, 4> scales_{{{1}, {4}, {16}, {64}}};
};

}  // namespace npu::hccl
