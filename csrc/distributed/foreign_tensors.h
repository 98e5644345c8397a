#pragma once

namespace npu::hccl {

// torch.distributed picks a backend by the tensor's device, so `hccl` never sees a CPU tensor or a
// sparse one, and could not say what to do about it. This puts a check before c10d's operators.
void register_foreign_tensor_check();

}  // namespace npu::hccl
