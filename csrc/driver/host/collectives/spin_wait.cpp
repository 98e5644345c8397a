#include "driver/host/collectives/spin_wait.h"

#include <sched.h>

#include <algorithm>
#include <set>

namespace npu::host {
namespace {

using namespace std::chrono_literals;

std::atomic<WaitPolicy> chosen_policy{WaitPolicy::kSpin};

// A core that has gone idle can take about as long to come back, in a virtual machine.
constexpr auto kSpinTime = 4ms;
constexpr Clock::duration kLongestSpin = 50ms;
// A peer may be on this core after all, as when a neighbour keeps another busy.
constexpr unsigned kSpinsPerYield = 128;
constexpr auto kLateYield = 1500us;  // About the scheduler's shortest time slice.
constexpr int kLateYieldsBorne = 3, kPromptWaitsPerLateYield = 16;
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

void YieldBackoff::note_late_yield(Deadline begin, Deadline end) {
  if (begin < until_.load(std::memory_order_relaxed)) return;  // A peer has noted this one.
  const int lateness = lateness_.load(std::memory_order_relaxed) + kPromptWaitsPerLateYield;
  const bool is_repeated = lateness > kLateYieldsBorne * kPromptWaitsPerLateYield;
  const Clock::duration longer = std::max(4 * length_.load(std::memory_order_relaxed), end - begin);
  const auto length = is_repeated ? std::min(longer, kLongestBackoff) : Clock::duration();
  lateness_.store(std::min(lateness, kLateYieldsBorne * kPromptWaitsPerLateYield),
                  std::memory_order_relaxed);
  length_.store(length, std::memory_order_relaxed);
  until_.store(end + length, std::memory_order_relaxed);
}

void YieldBackoff::note_prompt_wait() {
  if (const int lateness = lateness_.load(std::memory_order_relaxed); lateness > 0)
    lateness_.store(lateness - 1, std::memory_order_relaxed);
}

SpinWait::~SpinWait() {
  if (is_prompt_ && until_ != Deadline()) backoff_.note_prompt_wait();
}

bool SpinWait::spin() {
  const WaitPolicy policy = chosen_policy.load(std::memory_order_relaxed);
  if (policy == WaitPolicy::kSleep) return false;
  if (policy == WaitPolicy::kSpin && ++rounds_ % kSpinsPerYield != 0) {
    relax();
    return true;
  }
  const Deadline now = Clock::now();
  if (until_ == Deadline())
    until_ = std::min(now + std::min(kSpinTime + work_, kLongestSpin), pause_);
  if (now >= until_ || !backoff_.allows_yield(now)) return is_prompt_ = false;
  sched_yield();
  if (const Deadline end = Clock::now(); end - now > kLateYield + work_) {
    backoff_.note_late_yield(now, end);
    is_prompt_ = false;
  }
  return true;
}

}  // namespace npu::host
