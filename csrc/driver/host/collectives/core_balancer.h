// Keeps ranks that outnumber the cores spread evenly over them.
//
// A collective ends when the fullest core has had all its ranks' turns. The kernel would even them
// out too, but it takes tenths of a second over threads that have all run a moment ago.
#pragma once

#include <sched.h>

#include <optional>
#include <span>

#include "driver/host/runtime/futex_condition.h"

namespace npu::host {

// The allowed core with the fewest ranks, if it has at least two fewer than `own`.
std::optional<int> choose_emptier_core(std::span<const int> core_of_each_rank, int own,
                                       const cpu_set_t& allowed);

// One for the ranks of a node. Valid when zeroed; any rank may use it at any time.
class CoreBalancer {
 public:
  // Whether it is time to compare the cores. If so, this rank alone is told.
  bool take_turn(Deadline now);
  // For the rank that has the turn. Moves this thread if that helps, and leaves it unpinned.
  void balance(std::span<const int> core_of_each_rank, Deadline now);

 private:
  std::atomic<Deadline> next_turn_{};
  std::atomic<Clock::duration> pause_{};
};

}  // namespace npu::host
