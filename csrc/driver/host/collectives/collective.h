// A collective: post a descriptor, meet, read the peers' buffers in place, meet again.
//
// A rank writes only to its own memory, so one that gives up cannot be overwritten afterwards.
#pragma once

#include "driver/host/collectives/descriptors.h"
#include "driver/host/collectives/operation_task.h"

namespace npu::host {

class Collective final : public OperationTask {
 public:
  using OperationTask::OperationTask;

 private:
  // What to do once the barrier that this rank last arrived at is complete.
  enum class Step { kPost, kRead, kGatherSlices, kLeave };

  bool run(Deadline pause) override;
  // Each returns the next step, or nothing if no further barrier is needed.
  std::optional<Step> take_step();
  std::optional<Step> read();

  void copy_from_locals();
  void gather_slices();
  // The elements of an all-reduce that one slot reduces for everybody.
  std::pair<uint64_t, uint64_t> slice(int slot) const;

  LinkFaults links_{*group_, operation_};
  Descriptors descriptors_{*group_, operation_, links_};
  Step step_ = Step::kPost;
};

}  // namespace npu::host
