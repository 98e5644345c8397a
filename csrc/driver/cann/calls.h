// An operation as HCCL's calls.
#pragma once

#include "driver/cann/stream.h"
#include "driver/operation.h"

namespace npu::cann {

bool can_reduce(const std::string& chip, driver::Arithmetic arithmetic,
                driver::Reduction reduction);

// HCCL connects at the first use of each algorithm. This names what it chooses one by, and is equal
// on all ranks.
std::string route_of(const driver::Operation& operation);

// Across servers, some algorithms wait for the peers on the calling thread at every call.
inline bool may_block(driver::Kind kind) {
  return kind == driver::Kind::kAllToAll || kind == driver::Kind::kGather;
}

struct Endpoint {
  Handle communicator;
  int rank;
  int size;
  void* scratch;  // Device memory, for where HCCL wants a buffer that the operation does not have.
};

// The spans of each list must follow each other. A transfer's communicator has two ranks.
void enqueue(const driver::Operation& operation, const Endpoint& endpoint, Stream& stream);

}  // namespace npu::cann
