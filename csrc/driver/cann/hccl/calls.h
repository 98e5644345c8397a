// An operation as HCCL's calls.
#pragma once

#include <compare>

#include "driver/api/operation.h"
#include "driver/cann/runtime/stream.h"

namespace npu::cann {

bool can_reduce(const std::string& chip, driver::Arithmetic arithmetic,
                driver::Reduction reduction);

// HCCL connects at the first use of each algorithm. This is what it chooses one by, and is equal on
// all ranks.
struct Route {
  driver::Kind kind;
  driver::Arithmetic arithmetic{};
  uint8_t element_size = 0;
  driver::Reduction reduction{};
  int root = -1;
  int count_bits = 0;  // Of the largest span.
  bool is_even = true;

  auto operator<=>(const Route&) const = default;
};
Route route_of(const driver::Operation& operation);

// Across servers, some algorithms wait for the peers on the calling thread at every call.
// Only HcclAlltoAllV does, to learn their counts.
inline bool may_block(const driver::Operation& operation) {
  return operation.kind == driver::Kind::kGather ||
         (operation.kind == driver::Kind::kAllToAll && !operation.is_declared_even);
}

struct Endpoint {
  Handle communicator;
  int rank;
  int size;
  void* scratch;  // Device memory, for where HCCL wants a buffer that the operation does not have.
};

// The spans of each list must follow each other. A transfer's communicator has two ranks. An
// all-to-all must be declared even on all ranks or on none.
void enqueue(const driver::Operation& operation, const Endpoint& endpoint, Stream& stream);

}  // namespace npu::cann
