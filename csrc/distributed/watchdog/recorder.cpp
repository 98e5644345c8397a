#include "distributed/watchdog/recorder.h"

namespace npu::watchdog {
namespace {

using hccl::Flight;

std::optional<std::vector<int64_t>> as_vector(const std::optional<Flight::Sizes>& sizes) {
  return sizes ? std::optional(std::vector(sizes->begin(), sizes->end())) : std::nullopt;
}

// `epoch` is the Unix time at which the steady clock read zero.
TraceEntry make_entry(const Flight& flight, driver::Timeout epoch) {
  const bool transfers = is_transfer(flight.kind);
  const driver::Receipt& receipt = *flight.receipt;
  const bool is_done = receipt.stage() == driver::Stage::kDone;
  TraceEntry entry{
      .group = flight.group->number,
      .kind = transfers ? name_of(flight.kind) : "collective",
      .peer = transfers ? flight.group->global_ranks[flight.peer] : -1,
      .call = flight.as_call(),
      .state = is_done                ? "completed"
               : flight.has_started() ? "started"
                                      : "scheduled",
      .collectives = flight.collectives,
      .transfers = flight.transfers,
      .input_sizes = as_vector(flight.input_sizes),
      .output_sizes = as_vector(flight.output_sizes),
      .scalar_type = c10::toString(flight.scalar_type),
      .created_ns = (epoch + flight.created_at).count(),
      .started_ns = flight.has_started() ? (epoch + receipt.started_at()).count() : 0,
      .ended_ns = is_done ? (epoch + receipt.ended_at()).count() : 0,
      .timeout = std::chrono::duration<double>(flight.timeout).count(),
      .awaited = flight.is_awaited,
      .background = is_background(flight.caller),
      .listens = flight.listens() && flight.waited.load() < flight.timeout,
  };
  if (is_done) entry.call.sends = entry.call.expects = {};  // They grow with the job.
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

Trace Recorder::trace() {
  std::unique_lock lock(mutex_);
  const auto ring = ring_;
  const size_t end = added_;
  lock.unlock();
  const driver::Timeout epoch =
      std::chrono::system_clock::now().time_since_epoch() - driver::steady_now();
  Trace trace;
  trace.first = static_cast<int64_t>(end - ring.size());
  for (size_t id = trace.first; id < end; ++id) {
    const Flight& flight = *ring[id % ring.size()];
    const hccl::GroupIdentity& group = *flight.group;
    trace.rank = group.global_ranks[group.rank];
    if (std::ranges::count(trace.groups, group.number, &TracedGroup::number) == 0)
      trace.groups.push_back({group.number, group.name, pack_ranks(group.global_ranks)});
    trace.entries.push_back(make_entry(flight, epoch));
  }
  return trace;
}

}  // namespace npu::watchdog
