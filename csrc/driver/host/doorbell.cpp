#include "driver/host/doorbell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>

namespace npu::host {

void Doorbell::wake_all() {
  rings_.fetch_add(1);
  syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Doorbell::sleep(uint32_t rings, Deadline deadline) {
  using namespace std::chrono;
  // Bounded, because a peer may be killed between changing the condition and ringing.
  constexpr nanoseconds kLongestSleep = milliseconds(500);
  const auto left = std::clamp<nanoseconds>(deadline - Clock::now(), {}, kLongestSleep);
  const timespec timeout{.tv_sec = 0, .tv_nsec = left.count()};
  syscall(SYS_futex, &rings_, FUTEX_WAIT, rings, &timeout, nullptr, 0);
}

}  // namespace npu::host
