// Puts the operations of one launch on their streams, in an order that cannot deadlock.
#pragma once

#include "driver/cann/hccl/hccl_comm_cache.h"
#include "driver/cann/hccl/launch_status.h"

namespace npu::cann {

using LaunchStatuses = std::vector<std::shared_ptr<LaunchStatus>>;

// Only if all the operations are connected.
void enqueue_connected(HcclCommCache& comms, std::span<const driver::Launch> unit,
                       const LaunchStatuses& statuses, int rank, HcclLock& hccl_lock);
// Blocks, and takes the HCCL lock itself.
void connect_and_enqueue(HcclCommCache& comms, std::span<const driver::Launch> unit,
                         const LaunchStatuses& statuses, int rank);

}  // namespace npu::cann
