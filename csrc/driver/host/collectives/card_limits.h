// Strict mode: the host driver refuses what an Ascend 910B would, so that a test that passes here
// means something. The limits come from the vendor's manuals.
#pragma once

#include "driver/api/operation.h"
#include "util/error.h"

namespace npu::host {

// Reads TORCH_NPU_HOST_STRICT.
bool wants_strict_mode();

template <typename... Parts>
Error card_refusal(Module module, const Parts&... reason) {
  return {module, Code::kNotSupported,
          concat(reason..., " (TORCH_NPU_HOST_STRICT=1 refuses what an Ascend 910B would.)")};
}

// Throws if the vendor's HCCL could not run it for `rank`.
void check_card_limits(const driver::Operation& operation, int rank);

}  // namespace npu::host
