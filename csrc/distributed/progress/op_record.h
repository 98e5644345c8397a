// One launch of one operation: what deadlines, the watchdog and the flight recorder know of it.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/SmallVector.h>

#include "core/runtime/device.h"
#include "distributed/progress/call_site.h"
#include "distributed/progress/callers.h"
#include "distributed/progress/rank_state.h"

namespace npu::hccl {

struct GroupIdentity {
  std::string name;
  std::vector<int> global_ranks;
  int rank;
  int number;  // Counts this process's groups.
};

// "hccl:all_reduce" or "hccl:send 0->1", as PyTorch's backends name their calls.
std::string title_of(driver::Kind kind, int rank, int peer);

struct OpRecord {
  using Sizes = c10::SmallVector<int64_t, 4>;

  bool has_ended() const { return status->stage() >= driver::Stage::kDone; }
  bool has_failed() const { return status->stage() == driver::Stage::kFailed; }
  bool has_started() const { return status->started_at() != driver::Timeout::zero(); }

  void note_wait(Caller waiter);
  // Whether a background thread waits to be sent something, which may rightly never come.
  bool listens() const;
  watchdog::Call as_call() const;

  std::shared_ptr<const GroupIdentity> group;
  std::shared_ptr<driver::LaunchStatus> status;
  driver::Kind kind{};
  int peer = -1;
  driver::Timeout timeout{};
  uint64_t interruptions = 0;  // The process's count at the launch.
  // Among the group's collectives, or among its transfers with this peer and direction.
  int64_t sequence = 0;
  int64_t collectives = 0, transfers = 0;  // The group's so far, with this one.

  // From note_call(), if the group is watched.
  driver::Reduction reduction{};
  driver::DType dtype{};
  c10::ScalarType scalar_type = c10::ScalarType::Undefined;
  int tag = 0;
  int64_t count = 0;  // As in watchdog::Call, with the next two.
  std::vector<int64_t> sends, expects;
  int64_t input_bytes = 0;
  std::optional<Sizes> input_sizes, output_sizes;
  CallSite site;
  driver::Timeout created_at{};   // On the steady clock.
  driver::Timeout worked_time{};  // The same, less the time spent blocked or in checkpoints.

  // A transfer's time runs only once this is set: a posted receive may stay open for any time.
  std::atomic<bool> is_awaited{false};
  std::atomic<driver::Timeout> waited{};
  std::atomic<Caller> caller{};  // Who waits for it, or else who made it.
};

}  // namespace npu::hccl
