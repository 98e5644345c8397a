// What the watchdog's own thread does: publish, and act on the monitor's verdict.
#include <poll.h>
#include <sys/eventfd.h>

#include "distributed/progress/flight_recorder.h"
#include "distributed/watchdog/watchdog.h"
#include "util/running_clock.h"
#include "util/thread.h"

namespace npu::watchdog {
namespace {

constexpr int kCalmPeriodMs = 100;
constexpr int kTroubledPeriodMs = 20;
constexpr double kTroubledTime = 5;
// After a SIGTERM: when to stop waiting for a verdict. One that comes gets a moment to be raised
// and printed.
constexpr double kGiveUp = 0.9;
constexpr double kRaiseTime = 0.3;

// Since stderr may be a file on a disk that hangs.
void say_in_background(const std::string& text) {
  run_guarded("hccl-watchdog", [&] { start_thread("hccl-log", [text] { say(text); }).detach(); });
}

bool shows_failure(const RankState& state) {
  return !state.fault.empty() || std::ranges::any_of(state.groups, [](const Membership& group) {
    return !group.failure.empty();
  });
}

}  // namespace

void Watchdog::run() {
  ++running_count_;
  RunningClock clock;
  bool has_complained = false;
  const auto guarded = [&](auto step) {
    try {
      return step();
    } catch (const std::exception& error) {
      if (!std::exchange(has_complained, true))
        say_in_background(concat("warning: ", error.what()));
      return true;
    }
  };
  while (guarded([&] { return tick(clock.advance()); }) && !is_closed_) {
    pollfd woken{wake_.get(), POLLIN, 0};
    eventfd_t ignored;
    if (poll(&woken, 1, is_troubled_ ? kTroubledPeriodMs : kCalmPeriodMs) > 0)
      eventfd_read(wake_.get(), &ignored);
  }
  guarded([&] {
    leave();
    return true;
  });
  termination_.reset();
  --running_count_;
  {
    const std::lock_guard lock(mutex_);
    file_->unlock();
    has_left_ = true;
  }
  decided_.notify_all();
  resume_termination();
}

bool Watchdog::tick(double elapsed) {
  RankFileHeader& header = file_->header();
  const driver::Timeout now = driver::steady_now();
  std::unique_lock lock(mutex_);
  const RankState state = own_state(elapsed);
  file_->publish(state, now);
  lock.unlock();

  const bool is_signalled = header.signalled.load() != 0, has_failed = shows_failure(state);
  if ((has_failed && since_failure_ == 0) || (is_signalled && since_signal_ == 0))
    file_->wake_monitor();
  since_failure_ = has_failed ? since_failure_ + elapsed : 0;
  if (const auto message = has_verdict_ ? std::nullopt : file_->verdict()) adopt_verdict(*message);
  if (const uint32_t wanted = header.traces_wanted; wanted != std::exchange(traces_given_, wanted))
    file_->publish(flight_recorder().trace());
  is_troubled_ = is_signalled || (!has_verdict_ && has_failed && since_failure_ < kTroubledTime);

  if (has_verdict_ && (!state.paused || is_signalled)) since_verdict_ += elapsed;
  if (has_verdict_ && config_.grace && since_verdict_ > *config_.grace && !is_closed_) terminate();
  if (!is_signalled) return true;
  // The first tick after the signal spans time from before it.
  since_signal_ += since_signal_ > 0 ? elapsed : 1e-9;
  return since_signal_ < kGiveUp && (has_verdict_ ? since_verdict_ < kRaiseTime : !header.released);
}

void Watchdog::adopt_verdict(const std::string& message) {
  has_verdict_ = true;
  const Trace trace =
      flight_recorder().trace();  // Before anything is failed: where the rank stood.
  std::unique_lock lock(mutex_);
  verdict_ = message;
  for (const GroupEntry& group : groups_) {
    if (group.watched != nullptr) group.watched->fail(dist_error(Code::kHccl, message));
  }
  lock.unlock();
  decided_.notify_all();
  file_->publish(trace);
}

void Watchdog::terminate() {
  const std::string message = verdict().value_or("");
  say_in_background(concat("terminating rank ", self_.rank,
                           ", which has neither exited nor destroyed its groups ", *config_.grace,
                           " s after this verdict: ", message.substr(0, message.find('\n'))));
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  std::_Exit(1);
}

void Watchdog::leave() {
  std::unique_lock lock(mutex_);
  const RankState state = own_state(0);
  file_->publish(state, driver::steady_now());
  // The monitor may yet have to find the call on which the ranks disagreed, or dump the recorder.
  const bool is_needed = is_unchecked() || shows_failure(state) || state.ending != "finished";
  lock.unlock();
  if (is_needed && !has_verdict_) file_->publish(flight_recorder().trace());
}

}  // namespace npu::watchdog
