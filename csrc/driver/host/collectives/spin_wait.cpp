#include "driver/host/collectives/spin_wait.h"

#include <sched.h>

#include <set>

namespace npu::host {
namespace {

// For the whole process: a small group shares the cores with all the other ranks too.
std::atomic<bool> is_oversubscribed{false};

constexpr auto kSpinTime = std::chrono::microseconds(200);
constexpr unsigned kSpinsPerClockRead = 32;
constexpr unsigned kYields = 16;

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

bool outnumber_cores(const std::vector<std::string>& cores_by_rank) {
  std::set<size_t> cores;
  for (const std::string& digits : cores_by_rank) {
    for (size_t core = 0; core < digits.size(); ++core) {
      if (digits[core] == '1') cores.insert(core);
    }
  }
  return cores_by_rank.size() > cores.size();
}

bool SpinWait::spin() {
  ++rounds_;
  if (is_oversubscribed.load(std::memory_order_relaxed)) {
    // Handing the core over costs less than a sleep and a wake-up.
    return rounds_ <= kYields && sched_yield() == 0;
  }
  relax();
  if (rounds_ % kSpinsPerClockRead != 0) return true;
  if (rounds_ == kSpinsPerClockRead) until_ = Clock::now() + kSpinTime;
  return Clock::now() < until_;
}

void SpinWait::set_oversubscribed() {
  is_oversubscribed.store(true, std::memory_order_relaxed);
}

}  // namespace npu::host
