#include "distributed/watchdog/termination.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <ctime>
#include <thread>

#include "core/runtime/device.h"

namespace npu::watchdog {
namespace {

std::atomic<std::atomic<uint32_t>*> signal_flag{nullptr};
std::atomic<int> signal_wake{-1};
std::atomic<int> handlers_running{0};
std::atomic<bool> is_deferred{false};
timer_t last_resort;  // Repeats the signal, in case the watchdog thread is stuck.

// SA_RESETHAND has already restored the default action.
void defer(int) {
  const int saved = errno;
  ++handlers_running;
  std::atomic<uint32_t>* flag = signal_flag.load();
  if (in_bad_fork() || flag == nullptr) {
    kill(getpid(), SIGTERM);
  } else {
    const itimerspec in_a_second{{}, {.tv_sec = 1, .tv_nsec = 0}};
    timer_settime(last_resort, 0, &in_a_second, nullptr);
    is_deferred = true;
    *flag = 1;
    eventfd_write(signal_wake, 1);
  }
  --handlers_running;
  errno = saved;
}

void (*current_handler())(int) {
  struct sigaction action{};
  sigaction(SIGTERM, nullptr, &action);
  return action.sa_handler;
}

}  // namespace

DeferredTermination::DeferredTermination(std::atomic<uint32_t>& flag, int wake) {
  static const bool has_timer = [] {
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGTERM;
    return timer_create(CLOCK_MONOTONIC, &event, &last_resort) == 0;
  }();
  // The first process of a container ignores a SIGTERM that it does not handle.
  std::atomic<uint32_t>* none = nullptr;
  if (!has_timer || getpid() == 1 || current_handler() != SIG_DFL ||
      !signal_flag.compare_exchange_strong(none, &flag)) {
    return;
  }
  signal_wake = wake;
  struct sigaction action{};
  action.sa_handler = defer;
  action.sa_flags = SA_RESTART | SA_RESETHAND;
  is_installed_ = true;
  sigaction(SIGTERM, &action, nullptr);
}

DeferredTermination::~DeferredTermination() {
  if (!is_installed_) return;
  if (current_handler() == defer) signal(SIGTERM, SIG_DFL);
  signal_flag = nullptr;
  while (handlers_running > 0) std::this_thread::yield();
}

void resume_termination() {
  if (is_deferred) kill(getpid(), SIGTERM);
}

}  // namespace npu::watchdog
