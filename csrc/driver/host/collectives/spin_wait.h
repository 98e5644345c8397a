// Gives the peers a moment to arrive before a thread goes to sleep. A sleep and its wake-up cost
// more than a small collective, above all when they leave a core idle.
#pragma once

#include <string>
#include <vector>

#include "driver/host/runtime/futex_condition.h"

namespace npu::host {

// From the least crowded machine to the most.
enum class WaitPolicy {
  kSpin,
  kYield,  // Ranks outnumber cores, so spinning would take the core that a peer needs.
  kSleep,  // They could use up the control group's quota, and waiting must spend none of it.
};

// A digit for each core up to the last that this thread may run on: 1 if it may, and 0 if not.
std::string own_cores();
// Takes that of each rank of one machine, and the quota in cores.
WaitPolicy choose_wait_policy(const std::vector<std::string>& cores_by_rank, double quota);
// For the whole process, since a small group shares the cores with all other ranks too. The policy
// for the more crowded machine stays.
void set_wait_policy(WaitPolicy policy);

// A yield gives a thread that computes its whole time slice, where a sleeper would be woken at
// once. So when yields keep coming back late, a node's ranks do without them for a while. That goes
// by the share of waits, not of time: a hypervisor that takes a core away delays few waits but for
// long, and sleeping would then cost the other cores their turns too.
//
// Valid when zeroed; any rank may use it at any time.
class YieldBackoff {
 public:
  bool allows_yield(Deadline now) const { return now >= until_.load(std::memory_order_relaxed); }
  void note_late_yield(Deadline begin, Deadline end);
  void note_prompt_wait();

 private:
  std::atomic<Deadline> until_{};
  std::atomic<Clock::duration> length_{};
  std::atomic<int> lateness_{};
};

class SpinWait {
 public:
  // `work` is how long the peers may take for what they are known to be doing.
  SpinWait(YieldBackoff& backoff, Clock::duration work, Deadline pause)
      : backoff_(backoff), work_(work), pause_(pause) {}
  ~SpinWait();
  // False when the moment is over.
  bool spin();

 private:
  YieldBackoff& backoff_;
  const Clock::duration work_;
  const Deadline pause_;
  bool is_prompt_ = true;
  unsigned rounds_ = 0;
  Deadline until_{};
};

}  // namespace npu::host
