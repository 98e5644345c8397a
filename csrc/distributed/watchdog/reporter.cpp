#include "distributed/watchdog/reporter.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/device.h"
#include "distributed/watchdog/recorder.h"
#include "driver/printable.h"
#include "driver/settings.h"

namespace npu::watchdog {
namespace {

using diagnosis::Incident;

constexpr double kVerdictKeptSeconds = 24 * 3600;

// The status file of Huawei's package.
struct LastOperation {
  int64_t seq;
  std::string op_type, pg_id, comm_ids, status;
  NPU_FIELDS(seq, op_type, pg_id, comm_ids, status)
};

struct Status {
  std::vector<LastOperation> last_comm_op;
  bool is_master;
  std::string exception_message;
  int64_t global_pg_end_time;
  NPU_FIELDS(last_comm_op, is_master, exception_message, global_pg_end_time)
};

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// For the exporter, which outlives the job and does not know its incident folder.
void keep_verdict(const Path& folder, const std::string& name, const Incident& incident) {
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    if (age_of(entry.path()) > kVerdictKeptSeconds) unlink(entry.path().c_str());
  }
  write_whole(folder / name, serialize(without_evidence(incident)));
}

}  // namespace

void say(const std::string& text) {
  const std::string line = "torch_npu watchdog: " + printable(text, /*keep_newlines=*/true) + "\n";
  // Not through stdio, whose lock a stuck thread may hold.
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, line.data(), line.size());
}

Reporter::Reporter(Config config, std::string job, std::string node, int rank, int size)
    : config_(std::move(config)),
      job_(std::move(job)),
      node_(std::move(node)),
      rank_(rank),
      size_(size) {
  if (config_.status_folder) {
    std::string master = settings::text("MASTER_ADDR").value_or("unknown").substr(0, 64);
    std::ranges::replace_if(
        master, [](uint8_t c) { return !std::isalnum(c) && c != '.' && c != ':'; }, '-');
    status_path_ =
        Path(*config_.status_folder) / concat("torch_hccl_status-", rank, "_", master, "_",
                                              int{current_device()}, "_", size, "_", getpid(), "_",
                                              static_cast<int64_t>(unix_time() * 1000), ".log");
  }
  if (!config_.pipe_prefix) return;
  or_warn("open the dump pipe", [&] {
    const Path path = concat(*config_.pipe_prefix, rank, ".pipe");
    if (std::filesystem::is_fifo(std::filesystem::symlink_status(path))) unlink(path.c_str());
    if (mkfifo(path.c_str(), S_IRUSR | S_IWUSR) != 0) throw system_error("create " + path.string());
    pipe_path_ = path;
    pipe_ = Fd(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC | O_NOFOLLOW), "open the pipe");
  });
}

Reporter::~Reporter() {
  if (!pipe_path_.empty()) unlink(pipe_path_.c_str());
}

template <typename Action>
void Reporter::or_warn(const char* what, Action action) {
  try {
    action();
  } catch (const std::exception& error) {
    const std::string_view cause = error.what();
    if (!warned_.insert(what).second) return;
    say(concat("warning: rank ", rank_, " could not ", what, ". ",
               cause.substr(0, cause.find('\n'))));
  }
}

Incident Reporter::make_incident(const diagnosis::Verdict& verdict, diagnosis::Snapshot evidence,
                                 int number) const {
  return {.kind = verdict.kind,
          .fatal = verdict.fatal,
          .culprit_ranks = verdict.culprit_ranks,
          .suspect_ranks = verdict.suspect_ranks,
          .summary = verdict.summary,
          .report = verdict.report,
          .run_id = config_.run_id.value_or(job_),
          .job = job_,
          .number = number,
          .time = unix_time(),
          .evidence = std::move(evidence)};
}

Path Reporter::folder() const {
  if (!config_.incident_folder) return private_folder(temporary_, "incidents");
  create_folders(*config_.incident_folder);
  return *config_.incident_folder;
}

Path Reporter::file_of(const Incident& incident) const {
  return folder() / concat("incident-", job_, "-", incident.number, "-node", node_, ".json");
}

bool Reporter::write(const Incident& incident, IfExists if_exists) {
  bool is_new = true;
  or_warn("write the incident file",
          [&] { is_new = write_whole(file_of(incident), serialize(incident), if_exists); });
  if (!incident.fatal) return is_new;
  or_warn("keep the verdict for the exporter", [&] {
    keep_verdict(private_folder(temporary_, "verdicts"), concat(job_, "-node", node_, ".json"),
                 incident);
  });
  return is_new;
}

std::string Reporter::message(const Incident& incident) const {
  const std::string report = printable(incident.report, /*keep_newlines=*/true);
  try {
    const Path file = file_of(incident);
    if (std::filesystem::exists(file))
      return report + "\n  Incident file: " + printable(file.string());
  } catch (const std::exception&) {
    // Writing it has warned.
  }
  return report;
}

Path Reporter::dump_recorder(std::optional<Path> path) const {
  if (!path && config_.dump_prefix) path = concat(*config_.dump_prefix, rank_);
  if (!path) path = folder() / ("trace-" + job_) / concat("hccl_trace_rank_", rank_);
  create_folders(path->parent_path());
  write_whole(*path, recorder().dump(Format::kPickle));
  return *path;
}

void Reporter::dump_recorder_or_warn() {
  if (config_.recorder_size > 0) or_warn("dump the flight recorder", [&] { dump_recorder(); });
}

void Reporter::keep_up(const diagnosis::RankState& state, const std::string& error, double elapsed,
                       bool now) {
  char request[256];
  if (pipe_ && ::read(pipe_.get(), request, sizeof(request)) > 0) dump_recorder_or_warn();
  since_status_ += elapsed;
  if (status_path_.empty() || (!now && since_status_ < config_.status_interval)) return;
  since_status_ = 0;
  or_warn("write the status file", [&] { write_status(state, error); });
}

void Reporter::write_status(const diagnosis::RankState& state, const std::string& error) {
  Status status{
      {}, rank_ == 0, error, state.ending.empty() ? 0 : static_cast<int64_t>(unix_time() * 1000)};
  for (const diagnosis::Membership& group : state.groups) {
    const diagnosis::Queue& queue = group.queues.front();
    const int64_t sequence = std::min(queue.completed + 1, queue.enqueued);
    const auto call = std::ranges::find(queue.calls, sequence, &diagnosis::Call::sequence);
    if (sequence == 0 || call == queue.calls.end()) continue;
    const std::vector<int> members = diagnosis::unpack_ranks(group.members);
    std::string op = call->op;
    std::erase(op, '_');
    std::ranges::transform(op, op.begin(), ::toupper);
    status.last_comm_op.push_back({sequence, op, group.name,
                                   std::ssize(members) == size_ ? "all" : c10::Join(" ", members),
                                   sequence > queue.completed ? "start" : "end"});
  }
  create_folders(status_path_.parent_path());
  write_whole(status_path_, serialize(status));
}

}  // namespace npu::watchdog
