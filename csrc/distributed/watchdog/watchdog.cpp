#include "distributed/watchdog/watchdog.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "core/memory/memory_account.h"
#include "util/printable.h"
#include "util/thread.h"

namespace npu::watchdog {
namespace {

constexpr auto kLeavingTime = std::chrono::seconds(5);
constexpr auto kReleaseTime = std::chrono::seconds(10);
constexpr size_t kMostLeftGroups = 32;
constexpr size_t kLongestDetail = 4 << 10;

}  // namespace

void say(const std::string& text) {
  const std::string line = "torch_npu watchdog: " + printable(text, /*keep_newlines=*/true) + "\n";
  // Not through stdio, whose lock a stuck thread may hold.
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
}

Watchdog::Watchdog(Config config, Placement placement, int rank)
    : config_(config),
      job_ranks_(placement.job_ranks.begin(), placement.job_ranks.end()),
      verdict_timeout_(4000 + job_ranks_.size() / 4),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd"),
      file_(std::in_place, placement.board, rank) {
  self_.rank = rank;
  self_.host = host_name();
  self_.pid = getpid();
  self_.device = current_device();
  file_->publish(self_, driver::steady_now());
}

void Watchdog::start() {
  termination_.emplace(file_->header().signalled, wake_.get());
  start_thread("hccl-watchdog", [self = shared_from_this()] { self->run(); }).detach();
}

void Watchdog::close() {
  if (is_closed_.exchange(true)) return;
  // A rank that leaves after Ctrl-C does so because the job is being stopped.
  set_ending(interruption_count() == interruptions_ ? "finished" : "signal", "");
  std::unique_lock lock(mutex_);
  wake();
  if (!decided_.wait_for(lock, kLeavingTime, [&] { return has_left_; })) return;
  const bool awaits_comparison = is_unchecked() && self_.ending == "finished";
  lock.unlock();
  if (awaits_comparison && !python_hooks().join_job) await_release();
  // Old work objects may keep this object for long.
  lock.lock();
  wake_ = {};
  file_.reset();
}

// With Python, torch_npu_watchdog.rank does this.
void Watchdog::await_release() const {
  const RankFileHeader& header = file_->header();
  const auto deadline = std::chrono::steady_clock::now() + kReleaseTime;
  while (!header.released && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  if (!file_->verdict() || header.has_raised) return;
  std::atexit([] {
    std::fflush(nullptr);
    std::_Exit(1);
  });
}

bool Watchdog::covers(const std::vector<int>& global_ranks) const {
  return std::ranges::all_of(global_ranks, [&](int rank) { return job_ranks_.contains(rank); });
}

bool Watchdog::is_unchecked() const {
  return std::ranges::any_of(groups_, [](const GroupEntry& group) { return group.view.unchecked; });
}

void Watchdog::watch(WatchedGroup& watched, const hccl::GroupIdentity& group) {
  Membership view;
  view.name = group.name.substr(0, 256);
  view.number = group.number;
  view.members = pack_ranks(group.global_ranks);
  const std::string key =
      concat(std::hex, std::hash<std::string>()(group.name + "/" + c10::Join(" ", view.members)));
  std::lock_guard lock(mutex_);
  view.id = concat(key, "-", ++incarnations_[key]);
  groups_.push_back({&watched, std::move(view)});
}

void Watchdog::unwatch(WatchedGroup& watched) {
  std::lock_guard lock(mutex_);
  const auto group = std::ranges::find(groups_, &watched, &GroupEntry::watched);
  if (group == groups_.end()) return;
  own_state(0);  // For the last look at the group and its device.
  group->watched = nullptr;
  group->view.state = "left";
  group->view.timings.clear();
  if (std::ranges::count(groups_, nullptr, &GroupEntry::watched) > ssize_t{kMostLeftGroups}) {
    groups_.erase(std::ranges::find(groups_, nullptr, &GroupEntry::watched));
  }
  wake();
}

void Watchdog::set_ending(const std::string& ending, const std::string& detail) {
  std::lock_guard lock(mutex_);
  if (!self_.ending.empty()) return;
  if (ending == "exception") own_state(0);  // For the failures that came before it.
  self_.ending = ending;
  if (self_.fault.empty()) self_.detail = detail.substr(0, kLongestDetail);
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
  publish();
}

void Watchdog::publish() {
  const std::lock_guard lock(mutex_);
  if (file_) file_->publish(own_state(0), driver::steady_now());
}

void Watchdog::note_raised() {
  const std::lock_guard lock(mutex_);
  if (file_) file_->header().has_raised = 1;
}

void Watchdog::refresh(GroupEntry& group, double elapsed) {
  const driver::Timeout now = driver::steady_now();
  const std::chrono::duration<double> passed = now - std::exchange(group.seen_at, now);
  if (group.watched != nullptr) {
    Membership view = group.watched->describe();
    view.id = std::move(group.view.id);
    view.name = std::move(group.view.name);
    view.number = group.view.number;
    view.members = std::move(group.view.members);
    view.failed_for = group.view.failed_for;
    view.unchecked = !view.queues.front().marks.empty();
    // What fails after a crash follows from it, and must not make this rank pass for a victim.
    if (self_.ending == "exception") view.failure = std::move(group.view.failure);
    group.view = std::move(view);
  } else {
    for (Queue& queue : group.view.queues) {
      for (Call& call : queue.calls) call.age += passed.count();
    }
  }
  if (!group.view.failure.empty()) group.view.failed_for += elapsed;
}

RankState Watchdog::own_state(double elapsed) {
  RankState state = self_;
  state.blocked = hccl::is_foreground_blocked();
  state.waits_elsewhere = state.blocked && running_count_ > 1;
  std::optional<DeviceIndex> device;
  for (GroupEntry& group : groups_) {
    refresh(group, elapsed);
    state.groups.push_back(group.view);
    if (!device && group.watched != nullptr) device = group.watched->device();
  }
  if (!device) return state;
  state.device = self_.device = *device;
  state.memory = allocated_bytes(*device);
  if (const auto error = open_device(*device).fault().peek();
      error && error->module() != Module::kDist && !self_.paused) {
    state.fault = self_.fault = "device_error";
    state.detail = self_.detail = error->message().substr(0, kLongestDetail);
  }
  return state;
}

bool Watchdog::has_failure() {
  if (!self_.fault.empty()) return true;
  return !self_.paused && std::ranges::any_of(groups_, [](GroupEntry& group) {
    return group.watched != nullptr && !group.watched->describe().failure.empty();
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
    if (!verdict_deadline_) verdict_deadline_ = std::chrono::steady_clock::now() + verdict_timeout_;
    decided_.wait_until(lock, *verdict_deadline_, [&] {
      return verdict_ || is_closed_ || (self_.paused && self_.fault.empty());
    });
    return true;
  });
  return verdict();
}

void Watchdog::wake() const {
  eventfd_write(wake_.get(), 1);
}

}  // namespace npu::watchdog
