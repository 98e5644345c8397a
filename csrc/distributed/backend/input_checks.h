// Checks of the data that an operation would hand to other ranks. Both are off as a rule.
#pragma once

#include "distributed/backend/request.h"

namespace npu::hccl {

// It waits for the device.
bool reads_nan(const Request& request);
// Throws if an input is unsafe. The outputs become safe.
void check_safety(const Request& request);

}  // namespace npu::hccl
