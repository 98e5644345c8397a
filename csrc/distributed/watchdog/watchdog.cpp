#include "distributed/watchdog/watchdog.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "core/allocator.h"
#include "core/wait.h"
#include "distributed/diagnosis/straggler.h"
#include "distributed/running_clock.h"

namespace npu::watchdog {
namespace {

using diagnosis::Incident;
using diagnosis::Membership;
using diagnosis::RankState;

constexpr int kCalmPeriodMs = 100;
constexpr int kTroubledPeriodMs = 25;
constexpr double kTroubledTime = 5;
constexpr auto kVerdictPatience = std::chrono::seconds(4);
constexpr size_t kMostLeftGroups = 32;
constexpr size_t kLongestDetail = 4 << 10;
// An operation that has taken this long is looked into.
constexpr double kLongWait = 0.2;
// After a SIGTERM: when to stop waiting for other nodes, and when for anything. A verdict then
// gets a moment to be raised and printed.
constexpr double kDecideAlone = 0.55;
constexpr double kGiveUp = 0.9;
constexpr double kRaiseTime = 0.3;

std::atomic<int> running_watchdogs{0};

struct JobStatus {
  std::string run_id, job;
  std::vector<RankState> ranks;
  std::optional<Incident> incident;
  NPU_FIELDS(run_id, job, ranks, incident)
};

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

uint64_t monotonic_now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Incident without_evidence(Incident incident) {
  incident.evidence.ranks.clear();
  return incident;
}

}  // namespace

Watchdog::Watchdog(Config config, Roster roster, c10::intrusive_ptr<c10d::Store> store)
    : config_(std::move(config)),
      roster_(std::move(roster)),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd"),
      self_(blank_state(roster_.self, "running")) {
  const int rank = roster_.self.rank, size = static_cast<int>(roster_.members.size());
  const std::vector<int> locals = roster_.local_ranks();
  board_.emplace(
      BoardInfo{roster_.job, config_.run_id.value_or(roster_.job), roster_.self.node, size, locals},
      rank);
  board_->publish(self_, monotonic_now());
  reporter_.emplace(config_, roster_.job, concat(roster_.self.node), rank, size);
  python_.emplace(rank == locals.front() ? board_->folder().string() : "");
  speaker_.emplace(config_, roster_, *board_, *reporter_, std::move(store));
}

Watchdog::~Watchdog() {
  close();
}

void Watchdog::start() {
  termination_.emplace(board_->own().signalled, wake_.get());
  thread_ = std::thread([this] { run(); });
}

void Watchdog::close() {
  if (is_closed_.exchange(true)) return;
  // A rank that leaves after Ctrl-C does so because the job is being stopped.
  set_ending(interruption_count() == interruptions_ ? "finished" : "signal", "");
  wake();
  if (thread_.joinable()) thread_.join();
  // Old work objects may keep this object for long.
  const std::lock_guard lock(mutex_);
  wake_ = {};
}

bool Watchdog::covers(const std::vector<int>& global_ranks) const {
  std::set<int> missing(global_ranks.begin(), global_ranks.end());
  for (const Roster::Member& member : roster_.members) missing.erase(member.rank);
  return missing.empty();
}

void Watchdog::watch(Subject& subject, const hccl::GroupIdentity& group) {
  Membership view;
  view.name = group.name.substr(0, 256);
  view.members = diagnosis::pack_ranks(group.global_ranks);
  const std::string key = concat(std::hex, std::hash<std::string>()(group.name + serialize(view)));
  std::lock_guard lock(mutex_);
  view.id = concat(key, "-", ++incarnations_[key]);
  groups_.push_back({&subject, std::move(view)});
}

void Watchdog::unwatch(Subject& subject) {
  std::lock_guard lock(mutex_);
  const auto group = std::ranges::find(groups_, &subject, &Watched::subject);
  if (group == groups_.end()) return;
  own_state(0);  // For the last look at the group and its device.
  group->subject = nullptr;
  group->view.state = "left";
  group->view.timings.clear();
  if (std::ranges::count(groups_, nullptr, &Watched::subject) > ssize_t{kMostLeftGroups}) {
    groups_.erase(std::ranges::find(groups_, nullptr, &Watched::subject));
  }
  wake();
}

void Watchdog::set_ending(const std::string& ending, const std::string& detail) {
  std::lock_guard lock(mutex_);
  if (!self_.ending.empty()) return;
  if (ending == "exception") own_state(0);  // For the failures that came before it.
  self_.ending = ending;
  if (self_.fault.empty())
    self_.detail = detail.substr(detail.size() - std::min(detail.size(), kLongestDetail));
}

void Watchdog::set_fault(const std::string& fault, const std::string& detail) {
  std::lock_guard lock(mutex_);
  self_.fault = fault;
  self_.detail = detail.substr(0, kLongestDetail);
}

void Watchdog::set_paused(bool is_paused) {
  std::unique_lock lock(mutex_);
  own_state(0);  // For the last look at the device.
  self_.paused = is_paused;
  decided_.notify_all();
  const bool has_fault = !self_.fault.empty();
  lock.unlock();
  if (!is_paused || is_closed_) return;
  if (has_fault) await_verdict();
  // The peers must learn of the pause before they see what follows it.
  const std::unique_lock work(work_mutex_, kVerdictPatience);
  if (!work || !board_) return;
  lock.lock();
  board_->publish(own_state(0), monotonic_now());
}

void Watchdog::refresh(Watched& group, double elapsed) {
  if (group.subject != nullptr) {
    Membership view = group.subject->describe();
    view.id = std::move(group.view.id);
    view.name = std::move(group.view.name);
    view.members = std::move(group.view.members);
    view.failed_for = group.view.failed_for;
    // What fails after a crash follows from it, and must not make this rank pass for a victim.
    if (self_.ending == "exception") view.failure = std::move(group.view.failure);
    group.view = std::move(view);
  }
  if (!group.view.failure.empty()) group.view.failed_for += elapsed;
}

RankState Watchdog::own_state(double elapsed) {
  RankState state = self_;
  state.blocked = is_blocked();
  state.waits_elsewhere = state.blocked && running_watchdogs > 1;
  std::optional<DeviceIndex> device;
  for (Watched& group : groups_) {
    refresh(group, elapsed);
    state.groups.push_back(group.view);
    if (!device && group.subject != nullptr) device = group.subject->device();
  }
  if (!device) return state;
  state.memory = allocator().getDeviceStats(*device).allocated_bytes[0].current;
  if (const auto error = open_device(*device).fault().peek();
      error && error->module() != Module::kDist && !self_.paused) {
    state.fault = self_.fault = "device_error";
    state.detail = self_.detail = error->message().substr(0, kLongestDetail);
  }
  return state;
}

bool Watchdog::has_failure() {
  if (!self_.fault.empty()) return true;
  return !self_.paused && std::ranges::any_of(groups_, [](Watched& group) {
    return group.subject != nullptr && !group.subject->describe().failure.empty();
  });
}

std::optional<std::string> Watchdog::verdict() const {
  std::lock_guard lock(mutex_);
  return verdict_;
}

std::optional<std::string> Watchdog::await_verdict() {
  // In one slice: the caller may hold a lock that a signal handler would want.
  wait_until([&](driver::Timeout) {
    std::unique_lock lock(mutex_);
    if (verdict_ || !has_failure()) return true;
    wake();
    // Once is enough. If no verdict came then, none will.
    if (!patience_ends_) patience_ends_ = std::chrono::steady_clock::now() + kVerdictPatience;
    decided_.wait_until(lock, *patience_ends_, [&] {
      return verdict_ || is_closed_ || (self_.paused && self_.fault.empty());
    });
    return true;
  });
  return verdict();
}

std::string Watchdog::status() {
  const std::unique_lock work(work_mutex_, kVerdictPatience);
  if (!work || !board_) throw dist_error(Code::kUnavailable, "The watchdog does not answer.");
  JobStatus status{config_.run_id.value_or(roster_.job), roster_.job, {}, fatal_};
  if (!fatal_ && warning_ && !warning_->resolved) status.incident = without_evidence(*warning_);
  for (const auto& [rank, seat] : board_->seats()) {
    std::lock_guard lock(mutex_);
    if (auto state = rank == roster_.self.rank ? own_state(0) : board_->read(rank)) {
      status.ranks.push_back(std::move(*state));
    }
  }
  return serialize(status);
}

Path Watchdog::dump_recorder(std::optional<Path> path) {
  const std::unique_lock work(work_mutex_, kVerdictPatience);
  if (!work || !reporter_) throw dist_error(Code::kUnavailable, "The watchdog does not answer.");
  return reporter_->dump_recorder(std::move(path));
}

void Watchdog::wake() const {
  eventfd_write(wake_.get(), 1);
}

void Watchdog::run() {
  pthread_setname_np(pthread_self(), "hccl-watchdog");
  ++running_watchdogs;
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
  --running_watchdogs;
  decided_.notify_all();
  resume_termination();
}

bool Watchdog::tick(double elapsed) {
  BoardHeader& header = board_->own();
  const uint64_t now = monotonic_now();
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
  board_->publish(state, monotonic_now());
  reporter_->keep_up(state, verdict, 0, /*now=*/true);
  speaker_->leave(/*process_goes_on=*/state.paused);
  termination_.reset();
  speaker_.reset();
  board_.reset();
  python_.reset();
  reporter_.reset();
}

}  // namespace npu::watchdog
