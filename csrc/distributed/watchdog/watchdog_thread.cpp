// What the watchdog's own thread does: publish, have the speaker judge, and act on the verdict.
#include <poll.h>
#include <sys/eventfd.h>

#include "distributed/diagnosis/straggler.h"
#include "distributed/running_clock.h"
#include "distributed/watchdog/watchdog.h"

namespace npu::watchdog {
namespace {

using diagnosis::Incident;
using diagnosis::Membership;
using diagnosis::RankState;

constexpr int kCalmPeriodMs = 100;
constexpr int kTroubledPeriodMs = 25;
constexpr double kTroubledTime = 5;
// An operation that has taken this long is looked into.
constexpr double kLongWait = 0.2;
// After a SIGTERM: when to stop waiting for other nodes, and when for anything. A verdict then
// gets a moment to be raised and printed.
constexpr double kDecideAlone = 0.55;
constexpr double kGiveUp = 0.9;
constexpr double kRaiseTime = 0.3;

// Across nodes a look costs every node's state, so large jobs let a pipeline's bubbles pass.
double long_wait(int nodes) {
  return nodes == 1 ? kLongWait : std::clamp(nodes / 8.0, 0.5, 2.0);
}

Concern concern_of(const RankState& state, double long_wait) {
  Concern concern = state.fault.empty() ? Concern::kNone : Concern::kFailed;
  for (const Membership& group : state.groups) {
    if (!group.failure.empty()) return Concern::kFailed;
    if (group.state == "left") continue;
    if (is_kept_waiting(group)) concern = std::max(concern, Concern::kSlow);
    for (const diagnosis::Queue& queue : group.queues) {
      if (queue.waited >= long_wait) concern = std::max(concern, Concern::kWaiting);
    }
  }
  return concern;
}

}  // namespace

void Watchdog::run() {
  pthread_setname_np(pthread_self(), "hccl-watchdog");
  ++running_count_;
  RunningClock clock;
  bool has_complained = false;
  const auto guarded = [&](auto step) {
    try {
      const std::lock_guard work(work_mutex_);
      return step();
    } catch (const std::exception& error) {
      if (!std::exchange(has_complained, true)) say(concat("warning: ", error.what()));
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
  --running_count_;
  decided_.notify_all();
  resume_termination();
}

bool Watchdog::tick(double elapsed) {
  BoardHeader& header = board_->own();
  const driver::Timeout now = driver::steady_now();
  std::unique_lock lock(mutex_);
  RankState state = own_state(elapsed);
  const std::string verdict = verdict_.value_or("");
  lock.unlock();
  state.stack = python_->stacks(header.stack_wanted.exchange(0) != 0, elapsed);
  board_->publish(state, now);
  board_->observe(elapsed);
  reporter_->keep_up(state, verdict, elapsed, /*now=*/false);

  const bool is_signalled = header.signalled.load() != 0;
  const bool is_pending = is_signalled && !fatal_ && has_pending_verdict(state);
  const Concern concern =
      is_pending ? Concern::kFailed : concern_of(state, long_wait(roster_.nodes));
  header.concern = concern;
  read_notices();
  if (!fatal_) speaker_->tick(elapsed, warning_, /*cannot_wait=*/since_signal_ >= kDecideAlone);
  read_notices();
  is_troubled_ =
      is_signalled || (!fatal_ && concern == Concern::kFailed && since_failure_ < kTroubledTime);
  since_failure_ = concern == Concern::kFailed ? since_failure_ + elapsed : 0;

  if (fatal_ && (!state.paused || is_signalled)) since_verdict_ += elapsed;
  if (fatal_ && config_.grace && since_verdict_ > *config_.grace && !is_closed_) {
    say(concat("terminating rank ", roster_.self.rank,
               ", which has neither exited nor destroyed its ", "groups ", *config_.grace,
               " s after this verdict: ", fatal_->summary));
    leave();
    std::_Exit(1);
  }
  if (!is_signalled) return true;
  // The first tick after the signal spans time from before it.
  since_signal_ += since_signal_ > 0 ? elapsed : 1e-9;
  return since_signal_ < kGiveUp && (fatal_ ? since_verdict_ < kRaiseTime : is_pending);
}

bool Watchdog::has_pending_verdict(const RankState& own) const {
  if (concern_of(own, kLongWait) == Concern::kFailed) return true;
  return std::ranges::any_of(board_->seats(), [&](const auto& entry) {
    const Board::Seat& seat = entry.second;
    if (seat.header().concern.load() == Concern::kFailed) return true;
    const auto peer = seat.has_exited ? board_->read(entry.first) : std::nullopt;
    return peer && peer->ending != "signal" && peer->ending != "finished";
  });
}

void Watchdog::read_notices() {
  const uint64_t posts = board_->post_count();
  if (fatal_ || posts == std::exchange(posts_seen_, posts)) return;
  if (auto warning = board_->posted(/*fatal=*/false)) {
    const bool is_new = !warning->resolved && (!warning_ || warning->number != warning_->number);
    if (is_new) python_->send(serialize(without_evidence(*warning)));
    warning_ = std::move(warning);
  }
  if (const auto verdict = board_->posted(/*fatal=*/true)) adopt_verdict(*verdict);
}

void Watchdog::adopt_verdict(const Incident& incident) {
  fatal_ = without_evidence(incident);
  const std::string message = reporter_->message(incident);
  // Before anything is failed, so that it shows where the rank stood.
  reporter_->dump_recorder_or_warn();
  python_->send(serialize(*fatal_));
  std::unique_lock lock(mutex_);
  const RankState state = own_state(0);
  lock.unlock();
  reporter_->keep_up(state, message, 0, /*now=*/true);
  lock.lock();
  verdict_ = message;
  for (const Watched& group : groups_) {
    if (group.subject != nullptr) group.subject->fail(dist_error(Code::kHccl, message));
  }
  decided_.notify_all();
}

void Watchdog::leave() {
  std::unique_lock lock(mutex_);
  const RankState state = own_state(0);
  const std::string verdict = verdict_.value_or("");
  lock.unlock();
  board_->publish(state, driver::steady_now());
  reporter_->keep_up(state, verdict, 0, /*now=*/true);
  speaker_->leave(/*process_goes_on=*/state.paused);
  termination_.reset();
  speaker_.reset();
  board_.reset();
  python_.reset();
  reporter_.reset();
}

}  // namespace npu::watchdog
