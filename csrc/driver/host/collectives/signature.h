// What ranks must agree on before data moves between them.
#pragma once

#include <span>
#include <string>

#include "driver/api/operation.h"

namespace npu::host {

struct Signature {
  static constexpr uint64_t kUneven = UINT64_MAX;

  static Signature of(const driver::Operation& operation);

  // Uneven counts are left out, to be compared pair by pair.
  bool agrees_with(const Signature& other) const;
  // Whether data goes from one rank to another in this collective.
  bool flows(int source, int destination) const;
  // "all_reduce(4 x float32, SUM)"
  std::string describe(std::span<const int> global_ranks) const;

  driver::Kind kind;
  driver::Reduction reduction;
  driver::DType dtype;
  int32_t root;  // Or the tag of a transfer.
  uint64_t count;
};

}  // namespace npu::host
