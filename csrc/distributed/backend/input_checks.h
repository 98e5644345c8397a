// Checks of the data that an operation would hand to other ranks. All are off as a rule.
#pragma once

#include "core/check/call_stack.h"
#include "distributed/backend/request.h"

namespace npu::hccl {

// It waits for the device.
bool reads_nan(const Request& request);
// Throws if an input is unsafe. The outputs become safe.
void check_safety(const Request& request);
// For the sanitizer, once the stream that it will run on has been ordered.
void check_races(const Request& request, c10::Stream stream, const CallStack* stack, bool async);

}  // namespace npu::hccl
