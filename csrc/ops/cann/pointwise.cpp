#include "ops/cann/pointwise.h"

#include <ATen/ScalarOps.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>

#include <numeric>

namespace npu::ops::aclnn {
namespace {

bool is_mask(const c10::Argument& argument) {
  return argument.name() == "condition" || argument.name() == "mask";
}

// Other numbers, such as `alpha`, take no part in promotion.
bool is_operand(const c10::Argument& argument, const c10::IValue& value) {
  if (value.isTensor()) return !argument.is_out() && value.toTensor().defined();
  const std::string& name = argument.name();
  return value.isScalar() && (name == "self" || name == "other" || name == "exponent" ||
                              name == "min" || name == "max");
}

// With the sizes and the layout that PyTorch would give it.
Tensor result_for(at::TensorList inputs, const Tensor& target, Dtype type) {
  const Tensor& first = inputs.front();
  const auto is_like_first = [&](In each) {
    return each.is_cpu() || (each.is_contiguous() && each.sizes() == first.sizes());
  };
  // The usual case needs no iterator. Several layouts are contiguous if a size is 1 or 0.
  if (!target.defined() && !first.is_cpu() && std::ranges::all_of(inputs, is_like_first) &&
      std::ranges::all_of(first.sizes(), [](int64_t size) { return size > 1; })) {
    return fresh(first, first.sizes(), type);
  }
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).declare_static_dtype(type).add_owned_output(target);
  for (const Tensor& each : inputs) {
    if (!each.is_cpu()) config.add_const_input(each);
  }
  return config.build().output();
}

}  // namespace

Dtype arithmetic_type(const Call& call, Promotion promotion) {
  if (promotion == Promotion::kToBool) return at::kBool;
  if (promotion == Promotion::kKeep) return call.first().scalar_type();
  at::native::ResultTypeState state;
  for (size_t i = 0; i < call.values.size(); ++i) {
    const c10::IValue& value = call.values[i];
    const c10::Argument& argument = call.schema.arguments()[i];
    if (!is_operand(argument, value) || is_mask(argument)) continue;
    state = value.isTensor() ? at::native::update_result_type_state(value.toTensor(), state)
                             : at::native::update_result_type_state(value.toScalar(), state);
  }
  const Dtype common = at::native::result_type(state);
  return promotion == Promotion::kToFloat && c10::isIntegralType(common, /*includeBool=*/true)
             ? c10::get_default_dtype_as_scalartype()
             : common;
}

Operands::Operands(const Call& call, Promotion promotion)
    : call(call), type_(arithmetic_type(call, promotion)) {
  const Dtype result_type = promotion == Promotion::kCompare ? at::kBool : type_;
  const Tensor target = call.target();
  if (target.defined()) check_cast(result_type, target);
  for (size_t i = 0; i < call.values.size(); ++i) {
    const c10::IValue& value = call.values[i];
    if (!is_operand(call.schema.arguments()[i], value)) {
      if (promotion == Promotion::kCommon && value.isScalar() &&
          is_rounded_by(type_, value.toScalar())) {
        type_ = at::kFloat;
      }
      continue;
    }
    if (is_mask(call.schema.arguments()[i])) mask_ = inputs_.size();
    inputs_.push_back(value.isTensor() ? value.toTensor()
                                       : c10::scalar_to_tensor(value.toScalar()));
  }
  if (promotion == Promotion::kWide || promotion == Promotion::kQuotient) {
    if (promotion == Promotion::kWide || !c10::isFloatingType(type_)) {
      for (Tensor& each : inputs_) each = aclnn::converted(each, type_);
    }
    type_ = c10::promoteTypes(type_, c10::isFloatingType(type_) ? at::kFloat : at::kLong);
  }
  result_ = result_for(inputs_, target, result_type);
  if (!result_.is_contiguous()) {
    order_.resize(result_.dim());
    std::iota(order_.begin(), order_.end(), 0);
    std::ranges::stable_sort(order_, std::greater(), [&](int64_t d) { return result_.stride(d); });
  }
  out = arranged(result_);
  const Dtype written = promotion == Promotion::kCompare ? at::kBool : type_;
  if (out.scalar_type() != written) out = fresh(out, out.sizes(), written);
}

// The vendor makes every tensor contiguous first, which this saves where all have one layout.
Tensor Operands::arranged(const Tensor& tensor) const {
  if (order_.empty() || tensor.dim() == 0) return tensor;
  Tensor full_rank = tensor;
  while (full_rank.dim() < result_.dim()) full_rank = full_rank.unsqueeze(0);
  return full_rank.permute(order_);
}

Tensor Operands::converted(size_t index, Dtype type) const {
  const Tensor input = aclnn::converted(inputs_[index], type);
  return input.is_cpu() ? fresh(out, {}, input.scalar_type()).fill_(input.item()) : arranged(input);
}

Tensor Operands::operator[](size_t index) const {
  return converted(index, index == mask_ ? at::kBool : type_);
}

Tensor Operands::unrounded(size_t index) const {
  const Tensor& input = inputs_[index];
  const bool is_wider = has(kHalves, type_) && input.dim() == 0 && input.scalar_type() != type_;
  return converted(index, is_wider ? at::kFloat : type_);
}

bool Operands::is_number(size_t index, std::optional<Dtype> spares) const {
  return inputs_[index].is_cpu() && c10::isFloatingType(type_) &&
         inputs_[index].scalar_type() != at::kBool &&
         (type_ == spares || !is_rounded_by(type_, number(index)));
}

std::optional<at::Scalar> Operands::converted_number(size_t index) const {
  if (!inputs_[index].is_cpu()) return std::nullopt;
  return aclnn::converted(inputs_[index], type_).item();
}

Tensor Operands::finish() const {
  if (out.dtype() != result_.dtype()) arranged(result_).copy_(out);
  return result_;
}

}  // namespace npu::ops::aclnn
