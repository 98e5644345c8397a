#include "distributed/watchdog/recorder.h"

namespace npu::watchdog {
namespace {

using hccl::Flight;

struct Frame {
  std::string name, filename;
  int line;
  NPU_FIELDS(name, filename, line)
};

struct Entry {
  int64_t record_id;
  int pg_id;
  std::pair<std::string, std::string> process_group;
  int64_t collective_seq_id, p2p_seq_id, op_id;
  bool is_p2p;
  std::string profiling_name;
  std::vector<std::vector<int64_t>> input_sizes{}, output_sizes{};
  std::vector<std::string> input_dtypes{}, output_dtypes{};
  std::string state{};
  bool retired = false;
  int64_t time_created_ns = 0;
  std::optional<int64_t> time_discovered_started_ns{}, time_discovered_completed_ns{};
  std::optional<double> duration_ms{};
  int64_t timeout_ms = 0;
  std::vector<Frame> frames{};
  std::string label{};
  NPU_FIELDS(record_id, pg_id, process_group, collective_seq_id, p2p_seq_id, op_id, is_p2p,
             profiling_name, input_sizes, output_sizes, input_dtypes, output_dtypes, state, retired,
             time_created_ns, time_discovered_started_ns, time_discovered_completed_ns, duration_ms,
             timeout_ms, frames, label)
};

struct GroupConfig {
  std::string name, desc, ranks;
  NPU_FIELDS(name, desc, ranks)
};

struct GroupStatus {
  int64_t last_enqueued_collective = -1, last_started_collective = -1,
          last_completed_collective = -1;
  NPU_FIELDS(last_enqueued_collective, last_started_collective, last_completed_collective)
};

struct Dump {
  std::string version = "2.10";
  std::map<std::string, GroupConfig> pg_config;
  std::map<std::string, GroupStatus> pg_status;
  std::vector<Entry> entries;
  NPU_FIELDS(version, pg_config, pg_status, entries)
};

std::string description_of(const hccl::GroupIdentity& group) {
  return group.name == "0" ? "default_pg" : "undefined";
}

// `epoch` is the Unix time at which the steady clock read zero.
Entry make_entry(const Flight& flight, int64_t id, driver::Timeout epoch, bool with_frames) {
  Entry entry{id,
              flight.group->number,
              {flight.group->name, description_of(*flight.group)},
              flight.collectives,
              flight.transfers,
              flight.collectives + flight.transfers,
              is_transfer(flight.kind),
              hccl::title_of(flight.kind, flight.group->rank, flight.peer)};
  if (flight.input_sizes) {
    entry.input_sizes.emplace_back(flight.input_sizes->begin(), flight.input_sizes->end());
    entry.input_dtypes.emplace_back(c10::toString(flight.scalar_type));
  }
  if (flight.output_sizes) {
    entry.output_sizes.emplace_back(flight.output_sizes->begin(), flight.output_sizes->end());
    entry.output_dtypes.emplace_back(c10::toString(flight.scalar_type));
  }
  const driver::Receipt& receipt = *flight.receipt;
  entry.retired = receipt.stage() == driver::Stage::kDone;
  entry.state = entry.retired ? "completed" : flight.has_started() ? "started" : "scheduled";
  entry.time_created_ns = (epoch + flight.created_at).count();
  if (flight.has_started())
    entry.time_discovered_started_ns = (epoch + receipt.started_at()).count();
  if (entry.retired) {
    entry.time_discovered_completed_ns = (epoch + receipt.ended_at()).count();
    entry.duration_ms =
        std::chrono::duration<double, std::milli>(receipt.ended_at() - receipt.started_at())
            .count();
  }
  entry.timeout_ms = std::chrono::duration_cast<std::chrono::milliseconds>(flight.timeout).count();
  if (flight.site.label != nullptr) entry.label = *flight.site.label;
  if (with_frames && flight.site.file != nullptr) {
    entry.frames.push_back({*flight.site.function, *flight.site.file, flight.site.line});
  }
  return entry;
}

}  // namespace

Recorder& recorder() {
  static auto& instance = *new Recorder;
  return instance;
}

void Recorder::restart(size_t capacity) {
  std::lock_guard lock(mutex_);
  ring_.clear();
  capacity_ = capacity;
  added_ = 0;
}

void Recorder::add(std::shared_ptr<const Flight> flight) {
  std::lock_guard lock(mutex_);
  if (capacity_ == 0) return;
  if (ring_.size() < capacity_) ring_.emplace_back();
  ring_[added_++ % capacity_] = std::move(flight);
}

std::string Recorder::dump(Format format, Selection selection) {
  std::unique_lock lock(mutex_);
  const auto ring = ring_;
  const size_t end = added_;
  lock.unlock();
  const driver::Timeout epoch =
      std::chrono::system_clock::now().time_since_epoch() - driver::steady_now();
  Dump dump;
  for (size_t id = end - ring.size(); id < end; ++id) {
    const Flight& flight = *ring[id % ring.size()];
    const hccl::GroupIdentity& group = *flight.group;
    if (!dump.pg_config.contains(group.name)) {
      dump.pg_config[group.name] = {group.name, description_of(group),
                                    "[" + c10::Join(", ", group.global_ranks) + "]"};
    }
    Entry entry = make_entry(flight, static_cast<int64_t>(id), epoch, selection.frames);
    GroupStatus& status = dump.pg_status[concat(group.number)];
    if (!entry.is_p2p) {
      status.last_enqueued_collective = flight.sequence;
      if (entry.state != "scheduled") status.last_started_collective = flight.sequence;
      if (entry.retired) status.last_completed_collective = flight.sequence;
    }
    if (selection.entries && !(selection.only_active && entry.retired))
      dump.entries.push_back(std::move(entry));
  }
  return serialize(dump, format);
}

}  // namespace npu::watchdog
