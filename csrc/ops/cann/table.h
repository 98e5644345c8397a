// The operators that run on a card.
#pragma once

#include "ops/cann/kernels.h"

namespace npu::ops::aclnn {

struct Native {
  using Formula = void(const Operands&);

  constexpr Native(const char* names, Types types, Kernel* kernel, Condition* condition = nullptr)
      : names(names), types(types), kernel(kernel), condition(condition) {}
  constexpr Native(const char* names, Types types, Promotion promotion, Formula* formula,
                   Condition* condition = nullptr)
      : names(names), types(types), promotion(promotion), formula(formula), condition(condition) {}

  // Whether the vendor's kernels can do this call.
  bool takes(const Call& call) const;
  Results run(const Call& call) const;

  // Separated by spaces. Each stands for its in-place and `out=` forms too.
  const char* names;
  // Those of the arithmetic, or of the first tensor if the operator is not elementwise.
  Types types;
  Kernel* kernel = nullptr;
  Promotion promotion = Promotion::kKeep;
  Formula* formula = nullptr;
  Condition* condition;
};

std::span<const Native> table();
// The table by overload.
const std::unordered_map<c10::OperatorName, const Native*>& natives();

}  // namespace npu::ops::aclnn
