// Lets threads, of one process or several, sleep until a condition on atomics holds.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace npu::host {

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;

// For waits that the layer above ends, by failing or closing the communicator.
inline constexpr Deadline kUntilEnded = Deadline::max();

// Valid when zeroed, so it can live in fresh shared memory. The condition's atomics must be
// sequentially consistent: either ring() sees the sleeper, or the sleeper sees the change.
class FutexCondition {
 public:
  // Call after changing the condition.
  void notify_all() {
    if (sleepers_.load() != 0) wake_all();
  }

  // False if the deadline came first.
  template <typename Condition>
  bool wait(Condition holds, Deadline deadline) {
    while (!holds()) {
      if (Clock::now() >= deadline) return false;
      sleepers_.fetch_add(1);
      const uint32_t epoch = epoch_.load();
      if (!holds()) sleep(epoch, deadline);
      sleepers_.fetch_sub(1);
    }
    return true;
  }

 private:
  void wake_all();
  void sleep(uint32_t epoch, Deadline deadline);

  std::atomic<uint32_t> epoch_{0};
  std::atomic<uint32_t> sleepers_{0};
};

}  // namespace npu::host
