// The elementwise formulas that are too long for a row of the table.
#include <ATen/ops/maximum.h>
#include <ATen/ops/rsub.h>

#include <cfloat>

#include "ops/cann/kernels/rows.h"

namespace npu::ops::aclnn {
namespace {

Tensor floor_quotient(const Tensor& dividend, const Tensor& divisor, Ints sizes) {
  const Tensor quotient = fresh(dividend, sizes);
  FloorDivide(dividend, divisor, quotient);
  return quotient;
}

// The vendor's own takes integers through fp32, as it does for their remainders.
Tensor truncated_quotient(const Tensor& dividend, const Tensor& divisor, Ints sizes) {
  const Tensor floor = floor_quotient(dividend, divisor, sizes);
  return floor + (floor.lt(0) & (floor * divisor).ne(dividend));
}

// The vendor takes an int64 number as it is. Other integers may pass through fp32.
std::optional<at::Scalar> second_as_number(const Operands& x) {
  if (x.is_number(1)) return x.number(1);
  return x.out.scalar_type() == at::kLong ? x.converted_number(1) : std::nullopt;
}

// For positions that are shifted or divided by a small number, which keeps their order.
void follow_known_values(const Operands& x, const at::Scalar& number,
                         c10::function_ref<int64_t(int64_t value, int64_t number)> result) {
  if (x.call.target().defined() || !has(kIndices, x.out.scalar_type())) return;
  const auto values = known_values(x.call.self());
  const auto is_small = [](int64_t each) { return each >= 0 && each <= INT32_MAX; };
  if (!values || !is_small(values->lowest) || !is_small(values->highest) ||
      !is_small(number.toLong()))
    return;
  remember_values(
      x.out, {result(values->lowest, number.toLong()), result(values->highest, number.toLong())});
}

}  // namespace

// The second operand goes to the vendor as a number where it is one that stays whole.
void add(const Operands& x) {
  Number alpha = x.call.number("alpha");
  const auto number = second_as_number(x);
  if (!number) return Add(x.unrounded(0), x.unrounded(1), alpha, x.out);
  Adds(x.unrounded(0), number, alpha, x.out);
  if (alpha->toDouble() == 1) follow_known_values(x, *number, std::plus<int64_t>());
}

void subtract(const Operands& x) {
  Number alpha = x.call.number("alpha");
  const auto number = second_as_number(x);
  number ? Subs(x.unrounded(0), number, alpha, x.out)
         : Sub(x.unrounded(0), x.unrounded(1), alpha, x.out);
}

void multiply(const Operands& x) {
  x.is_number(1, /*spares=*/at::kBFloat16) ? Muls(x.unrounded(0), x.number(1), x.out)
                                           : Mul(x.unrounded(0), x.unrounded(1), x.out);
}

void divide(const Operands& x) {
  x.is_number(1) ? Divs(x.unrounded(0), x.number(1), x.out)
                 : Div(x.unrounded(0), x.unrounded(1), x.out);
}

void floor_divide(const Operands& x) {
  const auto number = second_as_number(x);
  if (!number) return FloorDivide(x[0], x[1], x.out);
  FloorDivides(x[0], number, x.out);
  follow_known_values(x, *number, std::divides<int64_t>());  // A divisor of 0 does not get here.
}

void divide_with_rounding(const Operands& x) {
  constexpr int32_t kTruncate = 1;
  if (x.call["rounding_mode"].toStringView() == "floor") return floor_divide(x);
  if (x.out.is_floating_point()) return DivMod(x[0], x[1], kTruncate, x.out);
  x.out.copy_(truncated_quotient(x[0], x[1], x.out.sizes()));
}

void remainder(const Operands& x) {
  const Tensor dividend = x[0], divisor = x[1];
  if (x.out.is_floating_point()) return RemainderTensorTensor(dividend, divisor, x.out);
  Sub(dividend, floor_quotient(dividend, divisor, x.out.sizes()).mul_(divisor), 1, x.out);
}

void fmod(const Operands& x) {
  const Tensor dividend = x[0], divisor = x[1];
  if (x.out.is_floating_point()) return FmodTensor(dividend.expand(x.out.sizes()), divisor, x.out);
  Sub(dividend, truncated_quotient(dividend, divisor, x.out.sizes()).mul_(divisor), 1, x.out);
}

void compare(const Operands& x, const Operator<In, Number, Out>& with_number,
             const Operator<In, In, Out>& with_tensor, bool swaps) {
  if (const auto number = x.converted_number(1)) return with_number(x[0], number, x.out);
  with_tensor(x[swaps], x[!swaps], x.out);
}

void clamp_by_tensors(const Operands& x) {
  if (x.size() == 3) return Minimum(at::maximum(x[0], x[1]), x[2], x.out);
  (x.call.tensor("min").defined() ? Maximum : Minimum)(x[0], x[1], x.out);
}

void masked_fill(const Operands& x) {
  const Tensor value = x.size() == 3 ? x[2] : fresh(x.out, {}).fill_(*x.call.number("value"));
  SWhere(x[1], value, x[0], x.out);
}

void sigmoid_backward(const Operands& x) {
  const Tensor y = x[1].to(c10::promoteTypes(x.out.scalar_type(), at::kFloat));
  x.out.copy_(at::rsub(y, 1).mul_(y) * x[0]);
}

void sign(const Operands& x) {
  x.out.copy_(x[0].gt(0).to(at::kChar) - x[0].lt(0).to(at::kChar));
}

void nan_to_num(const Operands& x) {
  const Dtype type = x.out.scalar_type();
  const float largest = type == at::kHalf       ? float(std::numeric_limits<c10::Half>::max())
                        : type == at::kBFloat16 ? float(std::numeric_limits<c10::BFloat16>::max())
                                                : FLT_MAX;
  const auto given = [&](const char* name, float otherwise) {
    return static_cast<float>(x.call[name].toOptional<double>().value_or(otherwise));
  };
  NanToNum(x[0], given("nan", 0), given("posinf", largest), given("neginf", -largest), x.out);
}

}  // namespace npu::ops::aclnn
