// The operators that run on a card. The build writes the rows from those in operators/.
#pragma once

#include "ops/cann/pointwise.h"

namespace npu::ops::aclnn {

struct Native {
  // Whether the vendor's kernels can do this call.
  bool takes(const Call& call) const;
  Results run(const Call& call) const;

  // Separated by spaces. Each stands for its in-place and `out=` forms too.
  const char* names;
  // Those of the arithmetic, or of the first tensor if the operator is not elementwise.
  Types types;
  Promotion promotion = Promotion::kKeep;
  // One of these two.
  void (*formula)(const Operands&) = nullptr;
  Kernel* kernel = nullptr;
  Condition* condition = nullptr;
};

std::span<const Native> table();
// The rows of each overload, in the table's order.
const std::unordered_map<c10::OperatorName, std::vector<const Native*>>& natives();

}  // namespace npu::ops::aclnn
