// Matrix products.
#include <ATen/ops/addmm_meta_dispatch.h>
#include <ATen/ops/addmv_meta_dispatch.h>
#include <ATen/ops/bmm_meta_dispatch.h>
#include <ATen/ops/mm_meta_dispatch.h>

#include "ops/cann/kernels/kernels.h"
#include "ops/registration.h"

namespace npu::ops::aclnn {
namespace {

std::atomic<bool> allows_hf32_products{false}, allows_hf32_convolutions{true};

// Of two matrices, or two batches of them.
Tensor product(const Tensor& left, const Tensor& right, std::optional<int8_t> math = std::nullopt) {
  at::DimVector sizes(left.sizes());
  sizes.back() = right.size(-1);
  const Tensor out = fresh(left, sizes);
  if (left.size(-1) == 0) return out.zero_();
  (left.dim() == 2 ? Mm : BatchMatMul)(left, right, out, math.value_or(product_math(left)));
  return out;
}

// With a beta of zero, NaN in `self` does not count.
Tensor scaled_sum(const Call& call, const Tensor& self, const Tensor& left, const Tensor& right) {
  const at::Scalar alpha = *call.number("alpha"), beta = *call.number("beta");
  // The product must not be rounded before it is added to, nor leave fp16's range before it is
  // scaled. HF32 holds any half precision exactly.
  const Dtype type = left.scalar_type();
  const bool widens =
      has(kHalves, type) && (beta.toDouble() != 0 || (type == at::kHalf && alpha.toDouble() != 1));
  const Tensor multiplied =
      widens ? product(left.to(at::kFloat), right.to(at::kFloat), kHf32) : product(left, right);
  self.expand(multiplied.sizes());  // Throws if it cannot.
  if (alpha.toDouble() != 1) multiplied.mul_(alpha);
  if (beta.toDouble() != 0) multiplied.add_(self, beta);
  return multiplied.to(left.scalar_type());
}

// The vendor scales after rounding the product, and takes a tiny factor for 0.
bool is_scaled(const Call& call) {
  return call.number("beta")->toDouble() != 1 || call.number("alpha")->toDouble() != 1;
}

}  // namespace

int8_t product_math(const Tensor& operand) {
  return allows_hf32_products && operand.scalar_type() == at::kFloat ? kHf32 : kKeepDtype;
}

int8_t convolution_math(const Tensor& operand) {
  return allows_hf32_convolutions && operand.scalar_type() == at::kFloat ? kHf32 : kKeepDtype;
}

Results mm(const Call& call) {
  const Tensor left = call.self(), right = call.tensor("mat2");
  // The meta function has the words for a mistake.
  if (left.dim() != 2 || right.dim() != 2 || left.size(1) != right.size(0))
    at::meta::mm(left, right);
  return {product(left, right)};
}

Results bmm(const Call& call) {
  at::meta::bmm(call.self(), call.tensor("mat2"));
  return {product(call.self(), call.tensor("mat2"))};
}

bool can_dot(const Call& call) {
  return has_one_dtype(call) && call.self().dim() == 1 &&
         call.self().sizes() == call.tensor("tensor").sizes();
}

Results dot(const Call& call) {
  return {product(call.self().unsqueeze(0), call.tensor("tensor").unsqueeze(1)).squeeze_()};
}

Results addmm(const Call& call) {
  const Tensor self = call.self(), left = call.tensor("mat1"), right = call.tensor("mat2");
  const Tensor meta = at::meta::addmm(self, left, right);
  if (left.size(1) == 0 || self.dim() == 0 || is_scaled(call)) {
    return {scaled_sum(call, self, left, right)};
  }
  self.expand(meta.sizes());  // Throws if it cannot.
  const Tensor out = fresh(left, meta.sizes());
  Addmm(self, left, right, call.number("beta"), call.number("alpha"), out, product_math(left));
  return {out};
}

Results baddbmm(const Call& call) {
  const Tensor left = call.tensor("batch1"), right = call.tensor("batch2");
  const Tensor meta = at::meta::bmm(left, right), self = call.self().expand(meta.sizes());
  if (left.size(2) == 0 || self.is_cpu() || is_scaled(call)) {
    return {scaled_sum(call, call.self(), left, right)};
  }
  const Tensor out = fresh(left, meta.sizes());
  Baddbmm(call.self().dim() == 0 ? self : call.self(), left, right, 1, 1, out, product_math(left));
  return {out};
}

Results addmv(const Call& call) {
  const Tensor matrix = call.tensor("mat"), vector = call.tensor("vec");
  at::meta::addmv(call.self(), matrix, vector);
  return {scaled_sum(call, call.self().unsqueeze(-1), matrix, vector.unsqueeze(1)).squeeze_(1)};
}

}  // namespace npu::ops::aclnn

void npu::ops::allow_hf32(bool in_products, bool in_convolutions) {
  aclnn::allows_hf32_products = in_products;
  aclnn::allows_hf32_convolutions = in_convolutions;
}
