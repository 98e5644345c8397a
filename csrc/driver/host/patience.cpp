#include "driver/host/patience.h"

#include <sched.h>

namespace npu::host {
namespace {

// For the whole process: a small group shares the cores with all the other ranks too.
std::atomic<bool> crowded{false};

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

bool Patience::linger() {
  ++rounds_;
  if (crowded.load(std::memory_order_relaxed)) {
    // Handing the core over costs less than a sleep and a wake-up.
    return rounds_ <= kYields && sched_yield() == 0;
  }
  relax();
  if (rounds_ % kSpinsPerClockRead != 0) return true;
  if (rounds_ == kSpinsPerClockRead) until_ = Clock::now() + kSpinTime;
  return Clock::now() < until_;
}

void Patience::set_crowded() {
  crowded.store(true, std::memory_order_relaxed);
}

}  // namespace npu::host
