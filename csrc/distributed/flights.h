// A group's unfinished operations, and their deadlines. Safe to use from any thread.
#pragma once

#include <deque>
#include <mutex>

#include "core/device.h"

namespace npu::hccl {

struct Flight {
  bool has_ended() const { return receipt->stage() >= driver::Stage::kDone; }
  bool has_failed() const { return receipt->stage() == driver::Stage::kFailed; }

  driver::Kind kind;
  int peer;
  uint64_t
      sequence;  // Among the group's collectives, or the transfers with this peer and direction.
  driver::Timeout timeout;
  std::shared_ptr<driver::Receipt> receipt;
  uint64_t interruptions;  // The process's count at the launch.
  // A transfer's time runs only once this is set: a posted receive may stay open for any time.
  std::atomic<bool> is_awaited{false};
  driver::Timeout waited{};  // Touched only by inspect(), which one thread calls.
};

class Flights {
 public:
  Flights(std::string group_name, std::vector<int> global_ranks, int rank)
      : group_name_(std::move(group_name)), global_ranks_(std::move(global_ranks)), rank_(rank) {}

  void add(std::shared_ptr<Flight> flight);
  std::vector<std::shared_ptr<Flight>> unfinished();

  // Counts `elapsed` against the deadlines. Returns the error that should end the group, if any.
  std::optional<Error> inspect(driver::Communicator& communicator, DeviceIndex device,
                               driver::Timeout elapsed);
  Error timed_out(const Flight& flight, driver::Communicator& communicator,
                  driver::Timeout limit) const;

 private:
  std::string describe(const Flight& flight) const;
  std::string name(std::vector<int> ranks) const;

  const std::string group_name_;
  const std::vector<int> global_ranks_;
  const int rank_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<Flight>> flights_;
};

}  // namespace npu::hccl
