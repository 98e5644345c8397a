#include "distributed/progress/flight_recorder.h"

namespace npu::watchdog {
namespace {

using hccl::OpRecord;

constexpr size_t kCacheLine = 64;

std::optional<std::vector<int64_t>> as_vector(const std::optional<OpRecord::Sizes>& sizes) {
  return sizes ? std::optional(std::vector(sizes->begin(), sizes->end())) : std::nullopt;
}

// `epoch` is the Unix time at which the steady clock read zero.
TraceEntry make_entry(const OpRecord& record, driver::Timeout epoch) {
  const bool transfers = is_p2p(record.kind);
  const driver::LaunchStatus& status = *record.status;
  const bool is_done = status.stage() == driver::Stage::kDone;
  TraceEntry entry{
      .group = record.group->number,
      .kind = transfers ? name_of(record.kind) : "collective",
      .peer = transfers ? record.group->global_ranks[record.peer] : -1,
      .call = record.as_call(),
      .state = is_done                ? "completed"
               : record.has_started() ? "started"
                                      : "scheduled",
      .collectives = record.collectives,
      .transfers = record.transfers,
      .input_sizes = as_vector(record.input_sizes),
      .output_sizes = as_vector(record.output_sizes),
      .scalar_type = c10::toString(record.scalar_type),
      .created_ns = (epoch + record.created_at).count(),
      .started_ns = record.has_started() ? (epoch + status.started_at()).count() : 0,
      .ended_ns = is_done ? (epoch + status.ended_at()).count() : 0,
      .timeout = std::chrono::duration<double>(record.timeout).count(),
      .awaited = record.is_awaited,
      .background = is_background(record.caller),
      .listens = record.listens() && record.waited.load() < record.timeout,
  };
  if (is_done) entry.call.sends = entry.call.expects = {};  // They grow with the job.
  return entry;
}

}  // namespace

FlightRecorder& flight_recorder() {
  static auto& instance = *new FlightRecorder;
  return instance;
}

void FlightRecorder::restart(size_t capacity) {
  std::lock_guard lock(mutex_);
  ring_.clear();
  capacity_ = capacity;
  added_ = 0;
}

void FlightRecorder::add(std::shared_ptr<const OpRecord> record) {
  std::lock_guard lock(mutex_);
  if (capacity_ == 0) return;
  if (ring_.size() < capacity_) ring_.emplace_back();
  ring_[added_++ % capacity_] = std::move(record);
  // The oldest has long left the cache, and the next call will free it.
  const auto oldest = reinterpret_cast<uintptr_t>(ring_[added_ % ring_.size()].get());
  for (uintptr_t line = oldest - kCacheLine; line < oldest + sizeof(OpRecord); line += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(line), /*for writing*/ 1);
}

Trace FlightRecorder::trace() {
  std::unique_lock lock(mutex_);
  const auto ring = ring_;
  const size_t end = added_;
  lock.unlock();
  const driver::Timeout epoch =
      std::chrono::system_clock::now().time_since_epoch() - driver::steady_now();
  Trace trace;
  trace.first = static_cast<int64_t>(end - ring.size());
  for (size_t id = trace.first; id < end; ++id) {
    const OpRecord& record = *ring[id % ring.size()];
    const hccl::GroupIdentity& group = *record.group;
    trace.rank = group.global_ranks[group.rank];
    if (std::ranges::count(trace.groups, group.number, &TracedGroup::number) == 0)
      trace.groups.push_back({group.number, group.name, pack_ranks(group.global_ranks)});
    trace.entries.push_back(make_entry(record, epoch));
  }
  return trace;
}

}  // namespace npu::watchdog
