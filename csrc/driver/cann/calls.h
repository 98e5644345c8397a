// An operation as HCCL's calls.
#pragma once

#include "driver/cann/stream.h"
#include "driver/operation.h"

namespace npu::cann {

bool can_reduce(const std::string& chip, driver::Arithmetic arithmetic,
                driver::Reduction reduction);

// Equal on all ranks for operations that become the same calls. HCCL connects at the first of each.
std::string route_of(const driver::Operation& operation);

struct Endpoint {
  Handle communicator;
  int rank;
  int size;
  void* scratch;  // Device memory, for where HCCL wants a buffer that the operation does not have.
};

// The spans of each list must follow each other. A transfer's communicator has two ranks.
void enqueue(const driver::Operation& operation, const Endpoint& endpoint, Stream& stream);

}  // namespace npu::cann
