// Puts the operations of one launch on their streams, in an order that cannot deadlock.
#pragma once

#include "driver/cann/hccl/hccl_comm_cache.h"
#include "driver/cann/hccl/launch_status.h"

namespace npu::cann {

using LaunchStatuses = std::vector<std::shared_ptr<LaunchStatus>>;

// Whether it can be enqueued without waiting for a peer.
bool needs_no_wait(HcclCommCache& comms, const driver::Operation& operation);
// The peers of its transfers must be connected. Blocks, unless no operation needs a wait.
void enqueue_unit(HcclCommCache& comms, std::span<const driver::Launch> unit,
                  const LaunchStatuses& statuses, int rank, HcclLock& hccl_lock);
// Blocks, and takes the HCCL lock itself.
void connect_and_enqueue(HcclCommCache& comms, std::span<const driver::Launch> unit,
                         const LaunchStatuses& statuses, int rank);

}  // namespace npu::cann
