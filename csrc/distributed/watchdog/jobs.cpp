#include "distributed/watchdog/jobs.h"

#include "core/runtime/errors.h"
#include "distributed/progress/flight_recorder.h"
#include "distributed/watchdog/without_python.h"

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
    job->note_raised();
    // A group that the verdict has failed, here or on a peer, has nothing to add.
    const bool is_echo =
        verdict->starts_with(error.message().substr(0, error.message().find('\n')));
    return dist_error(error.code(), *verdict,
                      is_echo ? "" : "\nThis rank's own error: " + error.message());
  }
  return error;
}

// No group owns these.
std::vector<std::shared_ptr<Watchdog>>& shared_jobs() {
  static auto& jobs = *new std::vector<std::shared_ptr<Watchdog>>;
  return jobs;
}

}  // namespace

Registration register_group(const hccl::GroupIdentity& group, bool is_default_group,
                            hccl::Rendezvous& rendezvous,
                            const c10::intrusive_ptr<c10d::Store>& store,
                            std::chrono::milliseconds timeout) {
  const auto jobs = open_jobs();
  for (auto job = jobs.rbegin(); job != jobs.rend() && !is_default_group; ++job) {
    if ((*job)->covers(group.global_ranks)) return {*job, false};
  }
  const Config config = Config::read();
  if (!config.is_on) return {};
  const auto& join_job = python_hooks().join_job;
  try {
    Placement placement =
        join_job ? join_job(store, group, is_default_group, timeout) : start_job(group, rendezvous);
    if (placement.board.empty()) return {};
    const bool is_shared = placement.is_shared;
    // A forked child has neither the thread nor the board.
    const std::shared_ptr<Watchdog> job(
        new Watchdog(config, std::move(placement), group.global_ranks[group.rank]),
        [](Watchdog* self) { in_bad_fork() ? void() : delete self; });
    if (jobs.empty()) flight_recorder().restart(config.recorder_size);
    set_failure_explainer(explain);
    open_jobs(job);
    job->start();
    if (const std::lock_guard lock(jobs_mutex); is_shared) shared_jobs().push_back(job);
    return {job, !is_shared};
  } catch (const Error& error) {
    if (error.module() == Module::kDist) throw;  // The members have not met.
    say("warning: this rank runs without it. " + error.message());
    return {};
  }
}

void close_shared_jobs() {
  if (in_bad_fork()) return;
  std::unique_lock lock(jobs_mutex);
  const auto jobs = std::exchange(shared_jobs(), {});
  lock.unlock();
  for (const auto& job : jobs) job->close();
}

void publish_all_jobs() {
  for (const auto& job : open_jobs()) job->publish();
}

void set_process_ending(const std::string& ending, const std::string& detail) {
  for (const auto& job : open_jobs()) job->set_ending(ending, detail);
}

}  // namespace npu::watchdog
