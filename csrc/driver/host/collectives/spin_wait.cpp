#include "driver/host/collectives/spin_wait.h"

#include <sched.h>

#include <algorithm>
#include <set>

namespace npu::host {
namespace {

using namespace std::chrono_literals;

std::atomic<WaitPolicy> chosen_policy{WaitPolicy::kSpin};

constexpr auto kSpinTime = 500us;
// A peer may be on this core after all, as when a neighbour keeps another busy.
constexpr unsigned kSpinsPerYield = 128;
constexpr auto kLateYield = 1500us;  // About the scheduler's shortest time slice.
constexpr Clock::duration kLongestBackoff = 128ms;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

std::string own_cores() {
  cpu_set_t allowed;
  // It fails on a machine with more cores than the set holds.
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return std::string(CPU_SETSIZE, '1');
  std::string digits;
  for (int core = 0; core < CPU_SETSIZE; ++core) digits += CPU_ISSET(core, &allowed) ? '1' : '0';
  return digits.substr(0, digits.rfind('1') + 1);
}

WaitPolicy choose_wait_policy(const std::vector<std::string>& cores_by_rank, double quota) {
  std::set<size_t> cores;
  for (const std::string& digits : cores_by_rank) {
    for (size_t core = 0; core < digits.size(); ++core) {
      if (digits[core] == '1') cores.insert(core);
    }
  }
  const size_t ranks = cores_by_rank.size();
  // A rank's stream may wait while its main thread computes.
  if (static_cast<double>(std::min(2 * ranks, cores.size())) > quota) return WaitPolicy::kSleep;
  return ranks > cores.size() ? WaitPolicy::kYield : WaitPolicy::kSpin;
}

void set_wait_policy(WaitPolicy policy) {
  WaitPolicy known = chosen_policy;
  while (known < policy && !chosen_policy.compare_exchange_weak(known, policy)) {
  }
}

WaitPolicy wait_policy() {
  return chosen_policy.load(std::memory_order_relaxed);
}

void YieldBackoff::note_yield(Deadline begin, Deadline end) {
  const Clock::duration took = end - begin;
  const Deadline until = until_.load(std::memory_order_relaxed);
  if (took < kLateYield || begin < until) return;  // The latter: a peer has noted this one.
  // One by itself may be a timer's, or the watchdog's.
  const bool is_repeated = begin - until < took;
  const Clock::duration longer = std::max(4 * length_.load(std::memory_order_relaxed), took);
  const auto length = is_repeated ? std::min(longer, kLongestBackoff) : Clock::duration();
  length_.store(length, std::memory_order_relaxed);
  until_.store(end + length, std::memory_order_relaxed);
}

bool SpinWait::spin() {
  const WaitPolicy policy = wait_policy();
  if (policy == WaitPolicy::kSleep) return false;
  if (policy == WaitPolicy::kSpin && ++rounds_ % kSpinsPerYield != 0) {
    relax();
    return true;
  }
  const Deadline now = Clock::now();
  if (until_ == Deadline()) until_ = now + kSpinTime;
  if (now >= until_ || !backoff_.allows_yield(now)) return false;
  sched_yield();
  backoff_.note_yield(now, Clock::now());
  return true;
}

}  // namespace npu::host
