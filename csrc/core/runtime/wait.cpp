#include "core/runtime/wait.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <thread>

#include "core/runtime/errors.h"

namespace npu {
namespace {

constexpr auto kSlice = std::chrono::milliseconds(50);

Interpreter interpreter{[]() -> void* { return nullptr; }, [](void*) {}, [] {}};
std::atomic<uint64_t> interruptions{0};
std::atomic<int> waiting_threads{0};
std::atomic<int64_t> blocked_nanoseconds{0};

}  // namespace

void set_interpreter(const Interpreter& hooks) {
  interpreter = hooks;
}

void wait_until(c10::function_ref<bool(driver::Timeout)> attempt) {
  const auto start = std::chrono::steady_clock::now();
  ++waiting_threads;
  const auto resume = c10::make_scope_exit([start, state = interpreter.suspend()] {
    --waiting_threads;
    add_blocked_time(std::chrono::steady_clock::now() - start);
    interpreter.resume(state);
  });
  while (!attempt(kSlice)) {
    try {
      explain_failures_at_once([] { interpreter.handle_signals(); });
    } catch (...) {
      ++interruptions;
      throw;
    }
  }
}

void poll_until(c10::function_ref<bool()> condition) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  wait_until([&](driver::Timeout slice) {
    for (const auto end = Clock::now() + slice; !condition();) {
      const auto now = Clock::now();
      if (now >= end) return false;
      // Overshoots by an eighth at most, and polls rarely once the wait is long.
      std::this_thread::sleep_for(
          std::clamp<driver::Timeout>((now - start) / 8, std::chrono::microseconds(100), slice));
    }
    return true;
  });
}

bool is_blocked() {
  return waiting_threads.load() > 0;
}

driver::Timeout blocked_time() {
  return driver::Timeout(blocked_nanoseconds.load());
}

void add_blocked_time(driver::Timeout time) {
  blocked_nanoseconds += time.count();
}

uint64_t interruption_count() {
  return interruptions.load();
}

}  // namespace npu
