#pragma once

namespace npu::hccl {

// Lets DistributedDataParallel log how long its forward, backward and communication take.
void register_ddp_timer();

}  // namespace npu::hccl
