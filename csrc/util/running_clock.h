#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

namespace npu {

// Time for deadlines, read at least a few times a second. A longer gap means that this process was
// stopped, and so probably were its peers, so it counts as a short one.
class RunningClock {
 public:
  // Seconds since the last call.
  double advance() {
    constexpr double kLongestGap = 0.5;
    const auto now = std::chrono::steady_clock::now();
    return std::min(std::chrono::duration<double>(now - std::exchange(last_, now)).count(),
                    kLongestGap);
  }

 private:
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

}  // namespace npu
