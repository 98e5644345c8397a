#include "distributed/watchdog/jobs.h"

#include <c10/util/ScopeExit.h>

#include "core/errors.h"
#include "distributed/diagnosis/diagnose.h"
#include "distributed/watchdog/recorder.h"
#include "driver/settings.h"

namespace npu::watchdog {
namespace {

std::mutex jobs_mutex;

// Oldest first.
std::vector<std::shared_ptr<Watchdog>> open_jobs(std::shared_ptr<Watchdog> added = nullptr) {
  static auto& all = *new std::vector<std::weak_ptr<Watchdog>>;
  std::vector<std::shared_ptr<Watchdog>> open;
  if (in_bad_fork()) return open;
  std::lock_guard lock(jobs_mutex);
  if (added) all.push_back(added);
  for (const auto& entry : all) {
    if (auto job = entry.lock(); job && !job->is_closed()) open.push_back(std::move(job));
  }
  all.assign(open.begin(), open.end());
  return open;
}

// Puts the job's verdict in front of a group's own error.
Error explain(const Error& error) {
  for (const auto& job : open_jobs()) {
    const auto verdict = error.code() == Code::kUnavailable ? job->verdict() : job->await_verdict();
    if (!verdict) continue;
    // A group that the verdict has failed, here or on a peer, has nothing to add.
    const bool is_echo =
        verdict->starts_with(error.message().substr(0, error.message().find('\n')));
    return dist_error(error.code(), *verdict,
                      is_echo ? "" : "\nThis rank's own error: " + error.message());
  }
  return error;
}

// Before a job has a board, its ranks know only who has come to the store.
class Latecomers {
 public:
  Latecomers(const Config& config, const hccl::GroupIdentity& group)
      : config_(config), group_(group) {}

  void operator()(const hccl::Rendezvous::Progress& progress) {
    if (!progress.has_expired && (has_warned_ || progress.waited < config_.stall_limit)) return;
    const hccl::Rendezvous::Attendance attendance = progress.attendance();
    if (attendance.missing.empty() || attendance.token.empty()) return;
    has_warned_ = true;
    diagnosis::Snapshot snapshot = describe(attendance.missing, progress);
    const diagnosis::Verdict verdict = diagnose(snapshot);
    if (verdict.kind.empty()) return;
    // Every rank that is present comes to the same file.
    const std::string node =
        concat(std::hex, std::hash<std::string>()(node_identity()) & 0xffffffff);
    Config bare = config_;
    bare.pipe_prefix.reset();  // The watchdog proper opens it.
    Reporter& reporter =
        reporter_.emplace(bare, attendance.token, node, group_.global_ranks[group_.rank],
                          static_cast<int>(group_.global_ranks.size()));
    const diagnosis::Incident incident = reporter.make_incident(verdict, std::move(snapshot), 1);
    const bool is_first =
        reporter.write(incident, verdict.fatal ? IfExists::kReplace : IfExists::kKeep);
    if (verdict.fatal) raise(dist_error(Code::kTimeout, reporter.message(incident)));
    if (is_first) say(reporter.message(warning_.emplace(incident)));
  }

  void note_all_present() {
    if (!warning_) return;
    warning_->resolved = true;
    reporter_->write(*warning_);
    say("resolved: " + warning_->summary);
  }

 private:
  diagnosis::Snapshot describe(std::vector<int> missing,
                               const hccl::Rendezvous::Progress& progress) const {
    // If rank 0 starts the store, it is still waiting there for the same ranks as we are.
    if (missing.size() > 1 && settings::text("TORCHELASTIC_USE_AGENT_STORE") != "True")
      std::erase(missing, 0);
    diagnosis::Membership view;
    view.name = view.id = group_.name;
    view.members = diagnosis::pack_ranks(group_.global_ranks);
    view.state = "joining";
    view.failure = progress.has_expired ? "timeout" : "";
    view.failed_for = progress.waited;
    view.queues.emplace_back().waited = progress.waited;
    diagnosis::Snapshot snapshot;
    snapshot.stall_limit = config_.stall_limit;
    for (int rank = 0; rank < std::ssize(group_.global_ranks); ++rank) {
      if (std::ranges::binary_search(missing, rank)) continue;
      diagnosis::RankState& state = snapshot.ranks.emplace_back();
      state.rank = group_.global_ranks[rank];
      state.groups = {view};
    }
    return snapshot;
  }

  const Config& config_;
  const hccl::GroupIdentity& group_;
  bool has_warned_ = false;
  std::optional<Reporter> reporter_;
  std::optional<diagnosis::Incident> warning_;  // If this rank wrote it.
};

}  // namespace

Enrolment enrol(const hccl::GroupIdentity& group, bool is_default_group, hccl::Rendezvous& meeting,
                const c10::intrusive_ptr<c10d::Store>& store) {
  const auto jobs = open_jobs();
  for (auto job = jobs.rbegin(); job != jobs.rend() && !is_default_group; ++job) {
    if ((*job)->covers(group.global_ranks)) return {*job, false};
  }
  const Config config = Config::read();
  if (!config.is_on) return {};
  Latecomers latecomers(config, group);
  meeting.set_observer(std::ref(latecomers));
  const auto forget = c10::make_scope_exit([&] { meeting.set_observer(nullptr); });
  Roster roster = Roster::gather(meeting, store, group.global_ranks, group.rank);
  latecomers.note_all_present();
  try {
    // A forked child has neither the thread nor the board.
    const std::shared_ptr<Watchdog> job(
        new Watchdog(config, std::move(roster), meeting.fresh_store()),
        [](Watchdog* self) { in_bad_fork() ? void() : delete self; });
    if (jobs.empty()) recorder().restart(config.recorder_size);
    set_failure_explainer(explain);
    open_jobs(job);
    return {job, true};
  } catch (const Error& error) {
    say("warning: this rank runs without it. " + error.message());
    return {};
  }
}

std::shared_ptr<Watchdog> current_watchdog() {
  check_not_forked();
  const auto jobs = open_jobs();
  if (!jobs.empty()) return jobs.back();
  throw dist_error(Code::kUnavailable, "No watchdog is running. It starts with the first hccl ",
                   "group, unless TORCH_NPU_WATCHDOG=0.");
}

void set_process_ending(const std::string& ending, const std::string& detail) {
  for (const auto& job : open_jobs()) job->set_ending(ending, detail);
}

}  // namespace npu::watchdog
