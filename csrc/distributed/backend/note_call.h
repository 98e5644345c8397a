#pragma once

#include "distributed/backend/request.h"
#include "distributed/progress/op_record.h"

namespace npu::hccl {

// Fills in what only the watchdog and a profiler need.
void note_call(OpRecord& record, const Request& request);

}  // namespace npu::hccl
