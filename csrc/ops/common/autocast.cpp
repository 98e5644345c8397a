// torch.autocast("npu"). Which operator runs in which precision comes from ATen's own lists, less
// what Huawei's lack. The kernels are boxed, because ATen's templates take long to compile.
#include <ATen/autocast_mode.h>

#include "core/runtime/device.h"
#include "core/runtime/errors.h"
#include "ops/common/arguments.h"
#include "ops/registration.h"

namespace npu::ops {
namespace {

using at::ScalarType;
using at::Tensor;
using c10::OperatorHandle;
using torch::jit::Stack;

void call_without_autocast(const OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastPrivateUse1);
  op.callBoxed(stack);
}

void call_as(ScalarType type, const OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastPrivateUse1);
  for (c10::IValue& value : arguments_of(op, *stack)) {
    convert_tensors(
        value, [&](const Tensor& each) { return at::autocast::cached_cast(type, each, kNpu); });
  }
  op.callBoxed(stack);
}

void in_lower_precision(const OperatorHandle& op, Stack* stack) {
  call_as(at::autocast::get_autocast_dtype(kNpu), op, stack);
}

void in_float(const OperatorHandle& op, Stack* stack) {
  call_as(at::kFloat, op, stack);
}

void in_widest_type(const OperatorHandle& op, Stack* stack) {
  ScalarType widest = at::autocast::get_autocast_dtype(kNpu);
  for (const c10::IValue& value : arguments_of(op, *stack)) {
    for_each_tensor(value, [&](const Tensor& each) {
      if (at::autocast::is_eligible(each, kNpu)) {
        widest = c10::promoteTypes(widest, each.scalar_type());
      }
    });
  }
  call_as(widest, op, stack);
}

// For operators with a `dtype` argument, which need no widened copy of their input.
void with_float_result(const OperatorHandle& op, Stack* stack) {
  const auto values = arguments_of(op, *stack);
  c10::IValue& dtype = values[op.schema().argumentIndexWithName("dtype").value()];
  if (dtype.isNone() && at::autocast::is_eligible(values[0].toTensor(), kNpu)) dtype = at::kFloat;
  call_without_autocast(op, stack);
}

void refuse_unsafe_loss(const OperatorHandle&, Stack*) {
  raise(ops_error(Code::kParam, "binary_cross_entropy and BCELoss are unsafe to autocast, because ",
                  "their gradients overflow half precision. Drop the sigmoid and use ",
                  "binary_cross_entropy_with_logits or BCEWithLogitsLoss."));
}

// CUDA casts these and Huawei's package does not. Code for Ascend hands their results to fused
// operators, which take one dtype. tests/vendor/test_autocast.py compares the lists.
bool is_left_alone(std::string_view name) {
  return name == "rms_norm" || name == "vdot" || name == "linalg_vecdot" ||
         name.find("upsample_") != name.npos;
}

template <void (*kKernel)(const OperatorHandle&, Stack*)>
void register_all(torch::Library& aten, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (!is_left_alone(name)) aten.impl(name, torch::CppFunction::makeFromBoxedFunction<kKernel>());
  }
}

#define NPU_OPERATOR_NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),
#define NPU_REGISTERED_NAME(function, name, ...) name,

}  // namespace

void register_autocast() {
  constexpr auto kKey = c10::DispatchKey::AutocastPrivateUse1;
  open_library("_", kKey).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = open_library("aten", kKey);
  register_all<in_lower_precision>(aten, {AT_FORALL_LOWER_PRECISION_FP(NPU_OPERATOR_NAME)});
  register_all<in_float>(aten, {AT_FORALL_FP32(NPU_OPERATOR_NAME)});
  register_all<in_float>(aten, {AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(NPU_REGISTERED_NAME)});
  register_all<with_float_result>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(NPU_OPERATOR_NAME)});
  register_all<in_widest_type>(aten, {AT_FORALL_PROMOTE(NPU_OPERATOR_NAME)});
  register_all<refuse_unsafe_loss>(aten, {"binary_cross_entropy"});
}

}  // namespace npu::ops
