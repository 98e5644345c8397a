#include "distributed/watchdog/watchdog.h"

#include <sys/eventfd.h>

#include "core/allocator.h"

namespace npu::watchdog {
namespace {

using diagnosis::Membership;
using diagnosis::RankState;

constexpr auto kVerdictPatience = std::chrono::seconds(4);
constexpr size_t kMostLeftGroups = 32;
constexpr size_t kLongestDetail = 4 << 10;

struct JobStatus {
  std::string run_id, job;
  std::vector<RankState> ranks;
  std::optional<diagnosis::Incident> incident;
  NPU_FIELDS(run_id, job, ranks, incident)
};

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
  board_->publish(self_, driver::steady_now());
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
  board_->publish(own_state(0), driver::steady_now());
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
  state.waits_elsewhere = state.blocked && running_count_ > 1;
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

}  // namespace npu::watchdog
