// Conditions that several rows of the table share. Most calls that fail one are mistakes, for which
// the CPU's kernel has the words.
#include <ATen/SavedTensorHooks.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include "ops/cann/kernels/kernels.h"

namespace npu::ops::aclnn {

bool has_data(const Call& call) {
  return call.all_inputs([](const Tensor& each) { return each.numel() > 0; });
}

bool has_one_dtype(const Call& call) {
  const Dtype type = call.first().scalar_type();
  return call.all_inputs([&](const Tensor& each) { return each.scalar_type() == type; });
}

bool has_data_of_one_dtype(const Call& call) {
  return has_data(call) && has_one_dtype(call);
}

bool is_on_device(const Call& call) {
  return call.all_inputs([](const Tensor& each) { return !each.is_cpu(); });
}

bool has_one_size(const Call& call) {
  const Tensor first = call.first();
  return call.all_inputs([&](const Tensor& each) { return each.sizes() == first.sizes(); });
}

// The CPU raises for a whole number that is divided by 0, and only the host can see one.
bool has_valid_divisor(const Call& call) {
  const Tensor divisor = call.tensor("other");
  const Dtype type = arithmetic_type(call, Promotion::kCommon);
  return !divisor.is_cpu() || c10::isFloatingType(type) || divisor.to(type).item<int64_t>() != 0;
}

bool has_bool_mask(const Call& call) {
  const Tensor mask = call.tensor(call["mask"].isNone() ? "condition" : "mask");
  const c10::IValue& value = call["value"];
  return mask.scalar_type() == at::kBool && (!value.isTensor() || value.toTensor().dim() == 0);
}

bool fits_factor(const Call& call) {
  const at::Scalar factor = *call.number(call["alpha"].isNone() ? "value" : "alpha");
  const Dtype type = arithmetic_type(call, Promotion::kCommon);
  if (type == at::kBool) return !factor.isFloatingPoint() && factor.toLong() == 1;
  if (!holds(type, factor)) return false;
  // The vendor carries it in fp32 for int32, and takes for 1 whatever is 1 in fp32.
  const double given = factor.toDouble(), rounded = static_cast<float>(given);
  if (rounded != given && (type == at::kInt || (type == at::kDouble && rounded == 1))) return false;
  return !factor.isBoolean() && (c10::isFloatingType(type) || !factor.isFloatingPoint());
}

bool can_subtract(const Call& call) {
  return fits_factor(call) &&
         call.all_inputs([](const Tensor& each) { return each.scalar_type() != at::kBool; });
}

bool can_raise(const Call& call) {
  const c10::IValue& exponent = call["exponent"];
  const Dtype type = arithmetic_type(call, Promotion::kCommon);
  return c10::isFloatingType(type) ||
         (exponent.isInt() && exponent.toInt() >= 0 && holds(type, exponent.toInt()));
}

bool has_bound(const Call& call) {
  const auto is_given = [](const c10::IValue& bound) {
    return bound.isTensor() ? bound.toTensor().defined() : !bound.isNone();
  };
  const auto fits = [&](const c10::IValue& bound) {
    return !bound.isInt() || holds(arithmetic_type(call, Promotion::kCommon), bound.toInt());
  };
  return (is_given(call["min"]) || is_given(call["max"])) && fits(call["min"]) && fits(call["max"]);
}

bool has_known_approximation(const Call& call) {
  const std::string& name = call["approximate"].toStringRef();
  return name == "none" || name == "tanh";
}

bool is_unobserved(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
       c10::DispatchKey::FuncTorchBatched, c10::DispatchKey::FuncTorchGradWrapper,
       c10::DispatchKey::Batched, c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor,
       c10::DispatchKey::NestedTensor});
  return !tensor.key_set().has_any(kWrappers) &&
         !c10::impl::TorchDispatchModeTLS::any_modes_set() &&
         !at::SavedTensorDefaultHooks::get_hooks() &&
         !c10::impl::tls_is_dispatch_key_included(
             c10::DispatchKey::FuncTorchDynamicLayerBackMode) &&
         !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer) &&
         !tensor._fw_grad(/*level=*/0).defined();
}

}  // namespace npu::ops::aclnn
