// The mask that attention's sparse modes 2 to 4 take, whatever the lengths.
#pragma once

#include "core/runtime/device.h"
#include "ops/cann/call.h"

namespace npu::ops::aclnn {

Tensor causal_mask(DeviceIndex device);
// The vendor trusts that it gets that mask. This throws for another, and waits for the stream to
// find out, once for each version of a tensor. In a capture it is the replay that fails.
void check_causal_mask(const Tensor& mask);

}  // namespace npu::ops::aclnn
