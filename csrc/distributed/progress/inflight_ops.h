// A group's operations from launch to completion: their deadlines, their totals, and the account
// that the watchdog publishes. Safe to use from any thread.
#pragma once

#include <deque>
#include <mutex>

#include "distributed/progress/collective_timings.h"
#include "distributed/progress/op_record.h"
#include "distributed/progress/rank_state.h"
#include "distributed/progress/signature.h"

namespace npu::hccl {

class InflightOps {
 public:
  explicit InflightOps(std::shared_ptr<const GroupIdentity> group) : group_(std::move(group)) {}

  // Before the first operation.
  void keep_signature();
  // Numbers the operation.
  void add(const std::shared_ptr<OpRecord>& record);
  // Oldest first within each queue.
  std::vector<std::shared_ptr<OpRecord>> unfinished();
  uint64_t collective_count();

  // Counts `elapsed` against the deadlines. Returns the error that should end the group, if any.
  std::optional<Error> inspect(driver::Communicator& communicator, DeviceIndex device,
                               driver::Timeout elapsed);
  Error timed_out(const OpRecord& record, driver::Communicator& communicator,
                  driver::Timeout limit) const;

  // The queues, timings and totals.
  watchdog::Membership describe();

 private:
  struct Queue {
    int64_t completed = 0;
    std::shared_ptr<const OpRecord> last_completed;
    std::deque<std::shared_ptr<OpRecord>> open;  // A failed one stays, as evidence.
  };

  void retire(Queue& queue);  // Needs the mutex.
  std::string name(const OpRecord& record) const;
  std::string name(std::vector<int> ranks) const;

  const std::shared_ptr<const GroupIdentity> group_;
  std::mutex mutex_;
  Queue collectives_;
  std::map<std::pair<driver::Kind, int>, Queue> transfers_;
  int64_t transfer_count_ = 0;
  std::array<watchdog::Totals, static_cast<size_t>(driver::Kind::kRecv) + 1> totals_;
  CollectiveTimings timings_;
  std::optional<RollingSignature> signature_;
};

}  // namespace npu::hccl
