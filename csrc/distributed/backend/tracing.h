// What a profiler sees of a group's operations.
#pragma once

#include <ATen/record_function.h>

#include "distributed/progress/op_record.h"
#include "profiler/trace.h"

namespace npu::hccl {

// The call on its thread, as "hccl:all_reduce", which is how PyTorch's own backends report theirs.
// Null while nothing observes operators.
std::unique_ptr<at::RecordFunction> trace_call(std::span<const Request> requests, int rank);

// The operation on its stream. Call it while trace::is_on(), once the operation is numbered and
// enqueued, and before anything else is.
void trace_op(const OpRecord& record, c10::Stream stream);

}  // namespace npu::hccl
