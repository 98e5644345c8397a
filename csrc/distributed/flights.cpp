#include "distributed/flights.h"

#include <set>

#include "core/stream.h"

namespace npu::hccl {
namespace {

using driver::Stage;

constexpr size_t kOpenCallsShown = 8;

double as_seconds(driver::Timeout time) {
  return std::chrono::duration<double>(time).count();
}

}  // namespace

void Flights::keep_signature() {
  std::lock_guard lock(mutex_);
  signature_.emplace();
}

void Flights::add(const std::shared_ptr<Flight>& flight) {
  std::lock_guard lock(mutex_);
  const bool transfers = is_transfer(flight->kind);
  Queue& queue = transfers ? transfers_[{flight->kind, flight->peer}] : collectives_;
  queue.open.push_back(flight);
  flight->sequence = queue.completed + std::ssize(queue.open);
  flight->collectives = collectives_.completed + std::ssize(collectives_.open);
  flight->transfers = transfer_count_ += transfers;
  if (signature_ && !transfers) signature_->add(*flight);
  retire(queue);
}

void Flights::retire(Queue& queue) {
  while (!queue.open.empty() && queue.open.front()->receipt->stage() == Stage::kDone) {
    const Flight& flight = *queue.open.front();
    const driver::Timeout duration = flight.receipt->ended_at() - flight.receipt->started_at();
    watchdog::Totals& totals = totals_[static_cast<size_t>(flight.kind)];
    ++totals.count;
    totals.bytes += flight.input_bytes;
    totals.seconds += as_seconds(duration);
    totals.buckets.resize(std::size(watchdog::kDurationBounds) + 1);
    ++totals.buckets[std::ranges::lower_bound(watchdog::kDurationBounds, as_seconds(duration)) -
                     watchdog::kDurationBounds];
    if (&queue == &collectives_) {
      const Flight& previous = queue.last_completed ? *queue.last_completed : flight;
      // One rank that hands out piece after piece, as of a checkpoint, is awaited by design.
      const bool hands_out =
          flight.kind == previous.kind &&
          (flight.kind == driver::Kind::kBroadcast || flight.kind == driver::Kind::kScatter);
      // So is a checkpoint's coordinator, and training does not wait for the background.
      const bool is_aside = is_background(flight.caller);
      timekeeper_.add(
          is_aside ? driver::Timeout() : flight.worked_time - previous.worked_time,
          hands_out || is_aside || flight.site.is_checkpoint ? driver::Timeout() : duration);
    }
    ++queue.completed;
    queue.last_completed = std::move(queue.open.front());
    queue.open.pop_front();
  }
}

std::vector<std::shared_ptr<Flight>> Flights::unfinished() {
  std::vector<std::shared_ptr<Flight>> flights;
  const auto collect = [&](Queue& queue) {
    retire(queue);
    std::ranges::copy_if(queue.open, std::back_inserter(flights), std::not_fn(&Flight::has_ended));
  };
  std::lock_guard lock(mutex_);
  collect(collectives_);
  for (auto& [key, queue] : transfers_) collect(queue);
  return flights;
}

uint64_t Flights::collective_count() {
  std::lock_guard lock(mutex_);
  return collectives_.completed + collectives_.open.size();
}

std::optional<Error> Flights::inspect(driver::Communicator& communicator, DeviceIndex device,
                                      driver::Timeout elapsed) {
  const auto flights = unfinished();
  if (flights.empty()) return std::nullopt;
  if (auto error = communicator.failure()) return error;
  if (auto error = open_device(device).fault().peek()) return error;

  // To wait for an operation is to wait for those ahead of it too.
  std::set<std::pair<bool, int>> awaited_queues;
  for (auto each = flights.rbegin(); each != flights.rend(); ++each) {
    Flight& flight = **each;
    const std::pair queue(flight.kind == driver::Kind::kSend,
                          is_transfer(flight.kind) ? flight.peer : -1);
    if (is_synchronizing(device)) flight.note_wait({});
    if (awaited_queues.contains(queue)) flight.is_awaited = true;
    if (flight.is_awaited) awaited_queues.insert(queue);
  }
  for (const auto& flight : flights) {
    if (is_transfer(flight->kind) && !flight->is_awaited) continue;
    if (flight->receipt->stage() == Stage::kRunning) {
      const driver::Holdup holdup = communicator.holdup(flight->kind, flight->peer);
      if (!holdup.gone.empty()) {
        // The peer may have said why on its way out.
        return communicator.failure().value_or(
            dist_error(Code::kHccl, name(*flight), " cannot finish: ", name(holdup.gone),
                       holdup.gone.size() == 1 ? " has" : " have",
                       " exited or destroyed the group. The cause is in the output there."));
      }
    }
    flight->waited = flight->waited.load() + elapsed;
    if (flight->waited.load() >= flight->timeout && !flight->has_ended()) {
      return timed_out(*flight, communicator, flight->timeout);
    }
  }
  return std::nullopt;
}

Error Flights::timed_out(const Flight& flight, driver::Communicator& communicator,
                         driver::Timeout limit) const {
  const std::vector<int> awaited = communicator.holdup(flight.kind, flight.peer).awaited;
  const std::string cause = !awaited.empty()       ? "waiting for " + name(awaited)
                            : flight.has_started() ? "while moving data"
                                                   : "behind earlier work on its stream";
  return dist_error(Code::kTimeout, name(flight), " timed out after ", as_seconds(limit), " s, ",
                    cause,
                    ". Check that every rank makes the same calls, or raise the group's timeout.");
}

watchdog::Membership Flights::describe() {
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
    for (const auto& flight : queue.open) {
      if (shown.calls.size() > kOpenCallsShown) break;
      shown.calls.push_back(flight->as_call());
      if (flight->has_started()) shown.started = flight->sequence;
      shown.awaited |= flight->is_awaited;
    }
    if (queue.open.empty()) return;
    if (shown.calls.back().sequence != shown.enqueued)
      shown.calls.push_back(queue.open.back()->as_call());
    shown.background = std::ranges::all_of(
        queue.open, [](const auto& flight) { return is_background(flight->caller); });
    shown.listens = std::ranges::all_of(queue.open, &Flight::listens);
    shown.waited = as_seconds(queue.open.front()->waited);
    shown.timeout = as_seconds(queue.open.front()->timeout);
  };
  std::lock_guard lock(mutex_);
  add_queue(collectives_, "collective", -1);
  if (signature_) view.queues.front().marks = signature_->marks();
  for (auto& [key, queue] : transfers_)
    add_queue(queue, name_of(key.first), group_->global_ranks[key.second]);
  view.timings = timekeeper_.describe();
  for (size_t kind = 0; kind < totals_.size(); ++kind) {
    if (totals_[kind].count > 0)
      view.totals.emplace_back(totals_[kind]).op = name_of(static_cast<driver::Kind>(kind));
  }
  return view;
}

std::string Flights::name(const Flight& flight) const {
  return concat(name_of(flight.kind), " ", flight.sequence, " of group '", group_->name, "' on ",
                name({group_->rank}));
}

std::string Flights::name(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = group_->global_ranks[rank];
  return name_ranks(ranks);
}

}  // namespace npu::hccl
