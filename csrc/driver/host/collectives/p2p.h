// A send or a receive. A send never ends before its receive, whatever its size.
#pragma once

#include "driver/host/collectives/operation_task.h"

namespace npu::host {

class P2pTask final : public OperationTask {
 public:
  using OperationTask::OperationTask;

 private:
  // Always on its stream's worker, so it never pauses.
  bool run(Deadline) override;

  void send_locally();
  void receive_locally();
  void cross_network();
  void verify(const Signature& theirs) const;

  const bool sends_ = operation_.kind == driver::Kind::kSend;
  const int peer_ = operation_.peer;
  const driver::Span span_ = sends_ ? operation_.inputs.front() : operation_.outputs.front();
  const size_t bytes_ = span_.count * operation_.dtype.size;
  const Signature signature_ = Signature::of(operation_);
};

// Whether the running transfer with a peer lacks that peer's part.
driver::PendingPeers pending_p2p_peer(Group& group, driver::Kind kind, int peer);

}  // namespace npu::host
