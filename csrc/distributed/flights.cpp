#include "distributed/flights.h"

#include <set>

#include "core/stream.h"

namespace npu::hccl {

using driver::Stage;

void Flights::add(std::shared_ptr<Flight> flight) {
  std::lock_guard lock(mutex_);
  while (!flights_.empty() && flights_.front()->has_ended()) flights_.pop_front();
  flights_.push_back(std::move(flight));
}

std::vector<std::shared_ptr<Flight>> Flights::unfinished() {
  std::lock_guard lock(mutex_);
  std::erase_if(flights_, [](const auto& flight) { return flight->has_ended(); });
  return {flights_.begin(), flights_.end()};
}

std::optional<Error> Flights::inspect(driver::Communicator& communicator, DeviceIndex device,
                                      driver::Timeout elapsed) {
  const auto flights = unfinished();
  if (flights.empty()) return std::nullopt;
  if (auto error = communicator.failure()) return error;
  if (auto error = open_device(device).fault().peek()) return error;

  // To wait for a transfer is to wait for those ahead of it too.
  std::set<std::pair<driver::Kind, int>> awaited_lanes;
  for (auto each = flights.rbegin(); each != flights.rend(); ++each) {
    Flight& flight = **each;
    const std::pair lane(flight.kind, flight.peer);
    if (is_synchronizing(device) || awaited_lanes.contains(lane)) flight.is_awaited = true;
    if (flight.is_awaited && is_transfer(flight.kind)) awaited_lanes.insert(lane);
  }
  for (const auto& flight : flights) {
    if (is_transfer(flight->kind) && !flight->is_awaited) continue;
    if (flight->receipt->stage() == Stage::kRunning) {
      const driver::Holdup holdup = communicator.holdup(flight->kind, flight->peer);
      if (!holdup.gone.empty()) {
        // The peer may have said why on its way out.
        return communicator.failure().value_or(
            dist_error(Code::kHccl, describe(*flight), " cannot finish: ", name(holdup.gone),
                       holdup.gone.size() == 1 ? " has" : " have",
                       " exited or destroyed the group. The cause is in the output there."));
      }
    }
    flight->waited += elapsed;
    if (flight->waited >= flight->timeout && !flight->has_ended()) {
      return timed_out(*flight, communicator, flight->timeout);
    }
  }
  return std::nullopt;
}

Error Flights::timed_out(const Flight& flight, driver::Communicator& communicator,
                         driver::Timeout limit) const {
  const std::vector<int> awaited = communicator.holdup(flight.kind, flight.peer).awaited;
  const std::string cause = !awaited.empty() ? "waiting for " + name(awaited)
                            : flight.receipt->stage() == Stage::kQueued
                                ? "behind earlier work on its stream"
                                : "while moving data";
  return dist_error(Code::kTimeout, describe(flight), " timed out after ",
                    std::chrono::duration<double>(limit).count(), " s, ", cause,
                    ". Check that every rank makes the same calls, or raise the group's timeout.");
}

std::string Flights::describe(const Flight& flight) const {
  return concat(name_of(flight.kind), " ", flight.sequence, " of group '", group_name_, "' on ",
                name({rank_}));
}

std::string Flights::name(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = global_ranks_[rank];
  return name_ranks(ranks);
}

}  // namespace npu::hccl
