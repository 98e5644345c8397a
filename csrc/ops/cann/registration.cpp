// Which operators take which path on the cann driver.
#include "ops/registration.h"

#include <ATen/native/Resize.h>

#include "core/memory/storage.h"
#include "core/runtime/errors.h"
#include "ops/cann/fallback.h"
#include "ops/cann/overrides.h"
#include "ops/cann/table.h"
#include "ops/common/checked_kernel.h"
#include "ops/common/known_values.h"

namespace npu::ops {
namespace aclnn {
namespace {

using c10::DispatchKey;

// Their composite kernels would look for one of the device's, or refuse it.
constexpr std::string_view kWholeOnCpu[] = {"aten::convolution", "aten::_convolution",
                                            "aten::convolution_backward", "aten::mode"};

bool is_cpu_operator(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CPU) ||
         std::ranges::count(kWholeOnCpu, op.operator_name().name) > 0;
}

const Native* native_for(const Call& call) {
  const auto found = natives().find(call.schema.operator_name());
  if (found == natives().end()) return nullptr;
  const auto row =
      std::ranges::find_if(found->second, [&](auto* each) { return each->takes(call); });
  return row == found->second.end() ? nullptr : *row;
}

bool is_composed(const c10::OperatorHandle& op) {
  return !is_cpu_operator(op) && op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd);
}

// Moves the results of an in-place or `out=` form to where they belong.
void deliver(const Call& call, Results& results) {
  for (size_t i = 0; i < results.size(); ++i) {
    if (!is_written(call.schema.returns()[i])) continue;
    const Tensor target = call.target(i), result = results[i].toTensor();
    if (target.is_same(result)) continue;
    if (target.dtype() != result.dtype()) {
      raise(ops_error(Code::kType, "Expected out tensor to have dtype ", result.dtype(),
                      ", but got ", target.dtype(), " instead, in ", call.schema.name(), "."));
    }
    if (!call.is_in_place()) {
      at::native::resize_output(target, result.sizes());
    } else if (target.sizes() != result.sizes()) {
      raise(ops_error(Code::kParam, call.schema.name(), " cannot write a result of size ",
                      result.sizes(), " in place to a tensor of size ", target.sizes(), "."));
    }
    results[i] = target.copy_(result);
  }
}

void dispatch(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, arguments_of(op, *stack));
  const Native* native = native_for(call);
  if (native == nullptr && is_composed(op)) {
    return op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
  }
  const DeviceIndex device = common_device(op, call.values).index();
  check_not_forked();
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
  for (size_t i = 0; i < call.values.size(); ++i) {
    for_each_tensor(call.values[i], [&](const Tensor& each) {
      if (!each.is_privateuseone() || !each.has_storage()) return;
      check_has_memory(*each.unsafeGetTensorImpl());
      if (!is_written(call.schema.arguments()[i])) return;
      prepare_for_writing(each.storage());
      forget_values(each);
    });
  }
  const size_t base = stack->size() - call.values.size();
  const CheckedKernel checked(op, device, call.values);
  with_torch_errors([&] {
    if (native == nullptr) return run_on_cpu(device, op, *stack);
    Results results;
    try {
      results = native->run(call);
    } catch (const Error& error) {
      // This CANN lacks a symbol, which kernels find out before they write to an argument.
      if (error.code() != Code::kNotFound) throw;
      if (is_composed(op)) {
        return op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
      }
      if (!is_cpu_operator(op)) throw;
      return run_on_cpu(device, op, *stack);
    }
    deliver(call, results);
    torch::jit::drop(*stack, call.values.size());
    std::ranges::move(results, std::back_inserter(*stack));
  });
  checked.finish(std::span(*stack).subspan(base));
}

}  // namespace
}  // namespace aclnn

void register_cann_fallback() {
  open_library("_").fallback(torch::CppFunction::makeFromBoxedFunction<aclnn::dispatch>());
}

void register_cann_operators() {
  using c10::DispatchKey;
  register_common_operators(aclnn::copy, /*has_sparse=*/false);
  const auto kernel = c10::KernelFunction::makeFromBoxedFunction<aclnn::dispatch>();
  for (const auto& [name, rows] : aclnn::natives()) {
    register_kernel(name, DispatchKey::PrivateUse1, kernel);
  }
  for (const c10::OperatorHandle& op : composite_operators()) {
    if (aclnn::is_cpu_operator(op) && !op.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) {
      register_kernel(op.operator_name(), DispatchKey::PrivateUse1, kernel);
    }
  }
  for (auto key : {DispatchKey::AutogradPrivateUse1, DispatchKey::PrivateUse1}) {
    register_kernel({"aten::scaled_dot_product_attention", ""}, key,
                    c10::KernelFunction::makeFromBoxedFunction<aclnn::choose_attention>());
    register_kernel({"aten::dropout", ""}, key,
                    c10::KernelFunction::makeFromBoxedFunction<aclnn::choose_dropout>());
  }
}

void dry_run_on_cann(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  const aclnn::Call call(op, arguments);
  const std::string& name = op.operator_name().name;
  // The host's attention kernel stands where a card has its own.
  if (name.starts_with("aten::_scaled_dot_product_flash_attention_for_cpu")) return;
  const bool falls_back = name == "aten::copy_"
                              ? !aclnn::can_copy(call.self(), call.tensor("src"))
                              : aclnn::is_cpu_operator(op) && aclnn::native_for(call) == nullptr;
  if (falls_back) aclnn::note_fallback(call, /*is_dry_run=*/true);
}

bool has_native_kernel(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  return aclnn::native_for(aclnn::Call(op, arguments)) != nullptr;
}

std::vector<std::string> native_operators() {
  std::vector<std::string> names{"aten::copy_"};
  for (const auto& [name, rows] : aclnn::natives()) names.push_back(c10::toString(name));
  std::ranges::sort(names);
  return names;
}

}  // namespace npu::ops
