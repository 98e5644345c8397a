// Strict mode's limits on operators. Those on collectives are in
// driver/host/collectives/card_limits.h.
#pragma once

#include "ops/common/arguments.h"

namespace npu::ops {

// Once, before the first kernel. Does nothing unless TORCH_NPU_HOST_STRICT is set.
void start_strict_mode();
bool is_strict();
// After that. Lets the checks know when a fused operator would be one kernel on a card.
void mark_fused_kernels();

// Throws if a card would refuse the call.
void check_card_limits(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

}  // namespace npu::ops
