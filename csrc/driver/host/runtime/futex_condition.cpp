#include "driver/host/runtime/futex_condition.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>

namespace npu::host {

void FutexCondition::wake_all() {
  epoch_.fetch_add(1);
  syscall(SYS_futex, &epoch_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void FutexCondition::sleep(uint32_t epoch, Deadline deadline) {
  using namespace std::chrono;
  // Bounded, because a peer may be killed between changing the condition and ringing.
  constexpr nanoseconds kLongestSleep = milliseconds(500);
  const auto left = std::clamp<nanoseconds>(deadline - Clock::now(), {}, kLongestSleep);
  const timespec timeout{.tv_sec = 0, .tv_nsec = left.count()};
  syscall(SYS_futex, &epoch_, FUTEX_WAIT, epoch, &timeout, nullptr, 0);
}

}  // namespace npu::host
