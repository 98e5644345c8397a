// The engine of the elementwise operators.
#include "aclnn/operator.h"

namespace fake {
namespace {

constexpr int kMaxOperands = 6;

template <class Number>
std::vector<Number> apply(Number (*formula)(const Number*), const std::vector<Number>* columns,
                          size_t width, i64 count) {
  std::vector<Number> results(count);
  Number v[kMaxOperands];
  for (i64 i = 0; i < count; ++i) {
    for (size_t j = 0; j < width; ++j) v[j] = columns[j][columns[j].size() == 1 ? 0 : i];
    results[i] = formula(v);
  }
  return results;
}

Type common_type(std::initializer_list<View> operands, Types allowed, Rule rule) {
  Type common = kBool;
  const View* first = nullptr;
  for (auto& operand : operands) {
    if (operand.is_scalar || !operand.promotes) continue;
    if (!first) first = &operand;
    expect_types(rule == kSameType ? allowed & types(first->type) : allowed, {operand});
    common = promote(common, operand.type);
  }
  for (auto& operand : operands) {
    if (!operand.is_scalar || !operand.promotes || is_float(common)) continue;
    if (is_float(operand.type) || common == kBool)
      common = is_float(operand.type) ? kF32 : operand.type;
  }
  return common;
}

}  // namespace

View aside(View operand) {
  if (!operand.is_scalar) expect_types(types(kBool, kU8), {operand});
  operand.promotes = false;
  return operand;
}

Kernel map(const View& out, Types allowed, std::initializer_list<View> operands, Formula formula,
           Rule rule) {
  Type common = common_type(operands, allowed, rule);
  if (!formula.integer && !is_float(common)) common = kF32;
  Shape shape;
  for (auto& operand : operands) {
    shape = broadcast(shape, operand.sizes);
    EXPECT(is_float(common) || !is_float(operand.type), "a factor of %s cannot be cast to %s",
           name_of(operand.type), name_of(common));
  }
  Type result = rule == kCompares ? kBool : common;
  expect_shape(shape, {out});
  expect_types(kUsual, {out});
  expect_castable(result, out.type);
  Type for_scalars = is_float(common) && common != kF64 && rule < kNarrowScalars ? kF32 : common;

  return [=, inputs = std::vector(operands)] {
    auto run = [&]<class Number>(Number (*compute)(const Number*), auto read_all) {
      std::vector<Number> columns[kMaxOperands];
      for (size_t i = 0; i < inputs.size(); ++i) {
        const View& input = inputs[i];
        columns[i] = read_all(input.count() == 1 ? input : input.expand(shape));
        if (input.type != common) round_to(input.is_scalar ? for_scalars : common, columns[i]);
      }
      auto results = apply(compute, columns, inputs.size(), shape.count());
      if (result != out.type) round_to(result, results);
      write(out, results);
    };
    is_float(common) ? run(formula.real, read) : run(formula.integer, read_integers);
  };
}

}  // namespace fake
