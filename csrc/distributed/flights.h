// A group's operations from launch to completion: their deadlines, their totals, and the account
// that the watchdog publishes. Safe to use from any thread.
#pragma once

#include <deque>
#include <mutex>

#include "distributed/flight.h"
#include "distributed/signature.h"
#include "distributed/timekeeper.h"
#include "distributed/watchdog/rank_state.h"

namespace npu::hccl {

class Flights {
 public:
  explicit Flights(std::shared_ptr<const GroupIdentity> group) : group_(std::move(group)) {}

  // Before the first flight.
  void keep_signature();
  // Numbers the flight.
  void add(const std::shared_ptr<Flight>& flight);
  // Oldest first within each queue.
  std::vector<std::shared_ptr<Flight>> unfinished();
  uint64_t collective_count();

  // Counts `elapsed` against the deadlines. Returns the error that should end the group, if any.
  std::optional<Error> inspect(driver::Communicator& communicator, DeviceIndex device,
                               driver::Timeout elapsed);
  Error timed_out(const Flight& flight, driver::Communicator& communicator,
                  driver::Timeout limit) const;

  // The queues, timings and totals.
  watchdog::Membership describe();

 private:
  struct Queue {
    int64_t completed = 0;
    std::shared_ptr<const Flight> last_completed;
    std::deque<std::shared_ptr<Flight>> open;  // A failed one stays, as evidence.
  };

  void retire(Queue& queue);  // Needs the mutex.
  std::string name(const Flight& flight) const;
  std::string name(std::vector<int> ranks) const;

  const std::shared_ptr<const GroupIdentity> group_;
  std::mutex mutex_;
  Queue collectives_;
  std::map<std::pair<driver::Kind, int>, Queue> transfers_;
  int64_t transfer_count_ = 0;
  std::array<watchdog::Totals, static_cast<size_t>(driver::Kind::kRecv) + 1> totals_;
  Timekeeper timekeeper_;
  std::optional<RollingSignature> signature_;
};

}  // namespace npu::hccl
