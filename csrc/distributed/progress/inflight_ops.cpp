#include "distributed/progress/inflight_ops.h"

#include <set>

#include "core/runtime/stream.h"

namespace npu::hccl {
namespace {

using driver::Stage;

constexpr size_t kOpenCallsShown = 8;

double as_seconds(driver::Timeout time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

void InflightOps::keep_signature() {
  std::lock_guard lock(mutex_);
  signature_.emplace();
}

void InflightOps::add(const std::shared_ptr<OpRecord>& record) {
  std::lock_guard lock(mutex_);
  const bool transfers = is_p2p(record->kind);
  Queue& queue = transfers ? transfers_[{record->kind, record->peer}] : collectives_;
  queue.open.push_back(record);
  record->sequence = queue.completed + std::ssize(queue.open);
  record->collectives = collectives_.completed + std::ssize(collectives_.open);
  record->transfers = transfer_count_ += transfers;
  if (signature_ && !transfers) signature_->add(*record);
  retire(queue);
}

void InflightOps::retire(Queue& queue) {
  while (!queue.open.empty() && queue.open.front()->status->stage() == Stage::kDone) {
    const OpRecord& record = *queue.open.front();
    const driver::Timeout duration = record.status->ended_at() - record.status->started_at();
    watchdog::Totals& totals = totals_[static_cast<size_t>(record.kind)];
    ++totals.count;
    totals.bytes += record.input_bytes;
    totals.seconds += as_seconds(duration);
    totals.buckets.resize(std::size(watchdog::kDurationBounds) + 1);
    ++totals.buckets[std::ranges::lower_bound(watchdog::kDurationBounds, as_seconds(duration)) -
                     watchdog::kDurationBounds];
    if (&queue == &collectives_) {
      const OpRecord& previous = queue.last_completed ? *queue.last_completed : record;
      // One rank that hands out piece after piece, as of a checkpoint, is awaited by design.
      const bool hands_out =
          record.kind == previous.kind &&
          (record.kind == driver::Kind::kBroadcast || record.kind == driver::Kind::kScatter);
      // So is a checkpoint's coordinator, and training does not wait for the background.
      const bool is_aside = is_background(record.caller);
      timings_.add(
          is_aside ? driver::Timeout() : record.worked_time - previous.worked_time,
          hands_out || is_aside || record.site.is_checkpoint ? driver::Timeout() : duration);
    }
    ++queue.completed;
    queue.last_completed = std::move(queue.open.front());
    queue.open.pop_front();
  }
}

std::vector<std::shared_ptr<OpRecord>> InflightOps::unfinished() {
  std::vector<std::shared_ptr<OpRecord>> records;
  const auto collect = [&](Queue& queue) {
    retire(queue);
    std::ranges::copy_if(queue.open, std::back_inserter(records),
                         std::not_fn(&OpRecord::has_ended));
  };
  std::lock_guard lock(mutex_);
  collect(collectives_);
  for (auto& [key, queue] : transfers_) collect(queue);
  return records;
}

uint64_t InflightOps::collective_count() {
  std::lock_guard lock(mutex_);
  return collectives_.completed + collectives_.open.size();
}

std::optional<Error> InflightOps::inspect(driver::Communicator& communicator, DeviceIndex device,
                                          driver::Timeout elapsed) {
  const auto records = unfinished();
  if (records.empty()) return std::nullopt;
  if (auto error = communicator.failure()) return error;
  if (auto error = open_device(device).fault().peek()) return error;

  // To wait for an operation is to wait for those ahead of it too.
  std::set<std::pair<bool, int>> awaited_queues;
  for (auto each = records.rbegin(); each != records.rend(); ++each) {
    OpRecord& record = **each;
    const std::pair queue(record.kind == driver::Kind::kSend,
                          is_p2p(record.kind) ? record.peer : -1);
    if (is_synchronizing(device)) record.note_wait({});
    if (awaited_queues.contains(queue)) record.is_awaited = true;
    if (record.is_awaited) awaited_queues.insert(queue);
  }
  for (const auto& record : records) {
    if (is_p2p(record->kind) && !record->is_awaited) continue;
    if (record->status->stage() == Stage::kRunning) {
      const driver::PendingPeers pending_peers =
          communicator.pending_peers(record->kind, record->peer);
      if (!pending_peers.gone.empty()) {
        // The peer may have said why on its way out.
        return communicator.failure().value_or(
            dist_error(Code::kHccl, name(*record), " cannot finish: ", name(pending_peers.gone),
                       pending_peers.gone.size() == 1 ? " has" : " have",
                       " exited or destroyed the group. The cause is in the output there."));
      }
    }
    record->waited = record->waited.load() + elapsed;
    if (record->waited.load() >= record->timeout && !record->has_ended()) {
      return timed_out(*record, communicator, record->timeout);
    }
  }
  return std::nullopt;
}

Error InflightOps::timed_out(const OpRecord& record, driver::Communicator& communicator,
                             driver::Timeout limit) const {
  const std::vector<int> awaited = communicator.pending_peers(record.kind, record.peer).awaited;
  const std::string cause = !awaited.empty()       ? "waiting for " + name(awaited)
                            : record.has_started() ? "while moving data"
                                                   : "behind earlier work on its stream";
  return dist_error(Code::kTimeout, name(record), " timed out after ", as_seconds(limit), " s, ",
                    cause,
                    ". Check that every rank makes the same calls, or raise the group's timeout.");
}

watchdog::Membership InflightOps::describe() {
  watchdog::Membership view;
  const auto add_queue = [&](Queue& queue, const char* kind, int peer) {
    retire(queue);
    watchdog::Queue& shown = view.queues.emplace_back();
    shown.kind = kind;
    shown.peer = peer;
    shown.started = shown.completed = queue.completed;
    shown.enqueued = queue.completed + std::ssize(queue.open);
    if (queue.last_completed) {
      shown.calls.push_back(queue.last_completed->as_call());
      shown.background = is_background(queue.last_completed->caller);
    }
    for (const auto& record : queue.open) {
      if (shown.calls.size() > kOpenCallsShown) break;
      shown.calls.push_back(record->as_call());
      if (record->has_started()) shown.started = record->sequence;
      shown.awaited |= record->is_awaited;
    }
    if (queue.open.empty()) return;
    if (shown.calls.back().sequence != shown.enqueued)
      shown.calls.push_back(queue.open.back()->as_call());
    shown.background = std::ranges::all_of(
        queue.open, [](const auto& record) { return is_background(record->caller); });
    shown.listens = std::ranges::all_of(queue.open, &OpRecord::listens);
    shown.waited = as_seconds(queue.open.front()->waited);
    shown.timeout = as_seconds(queue.open.front()->timeout);
  };
  std::lock_guard lock(mutex_);
  add_queue(collectives_, "collective", -1);
  if (signature_) view.queues.front().marks = signature_->marks();
  for (auto& [key, queue] : transfers_)
    add_queue(queue, name_of(key.first), group_->global_ranks[key.second]);
  view.timings = timings_.describe();
  for (size_t kind = 0; kind < totals_.size(); ++kind) {
    if (totals_[kind].count > 0)
      view.totals.emplace_back(totals_[kind]).op = name_of(static_cast<driver::Kind>(kind));
  }
  return view;
}

std::string InflightOps::name(const OpRecord& record) const {
  return concat(name_of(record.kind), " ", record.sequence, " of group '", group_->name, "' on ",
                name({group_->rank}));
}

std::string InflightOps::name(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = group_->global_ranks[rank];
  return name_ranks(ranks);
}

}  // namespace npu::hccl
