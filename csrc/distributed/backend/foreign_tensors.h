#pragma once

namespace npu::hccl {

// torch.distributed picks a backend by the tensor's device, so `hccl` never sees a CPU tensor, a
// sparse one or a lazy view, and could not refuse it. This puts checks before c10d's operators.
void register_foreign_tensor_check();

}  // namespace npu::hccl
