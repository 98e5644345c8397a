// Shows the sanitizer what the CPU's operators do to pinned memory.
#include "ops/common/checked_kernel.h"
#include "ops/registration.h"

namespace npu::ops {
namespace {

using c10::DispatchKey;

void check_on_host(const std::string& name, const c10::OperatorHandle& op,
                   torch::jit::Stack& stack) {
  if (!sanitizer::checks_this_thread()) return;
  const std::span arguments = arguments_of(op, stack);
  bool has_pinned = false, has_device_tensor = false;
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& each) {
      has_device_tensor |= each.is_privateuseone();
      has_pinned = has_pinned ||
                   (each.is_cpu() && each.has_storage() && sanitizer::is_pinned(each.storage()));
    });
  }
  // A copy to or from the device is its stream's access.
  if (!has_pinned || (has_device_tensor && name == "aten::copy_")) return;
  sanitizer::check({name, std::nullopt, current_call_stack()},
                   operands_of(op.schema(), arguments, c10::kCPU));
}

void check_then_run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  check_on_host(op.operator_name().name, op, *stack);
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & kBelow, stack);
}

// These two read the memory themselves, and call resolve_neg last.
void check_export(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::string kName = "tolist() or numpy()";
  check_on_host(kName, op, *stack);
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

bool touches_memory(const c10::OperatorHandle& op) {
  const auto is_view = [](const c10::Argument& each) {
    return each.alias_info() != nullptr && !is_written(each);
  };
  return (op.hasKernelForDispatchKey(DispatchKey::CPU) || op.schema().name() == "aten::copy_") &&
         !op.hasTag(at::Tag::inplace_view) && std::ranges::none_of(op.schema().returns(), is_view);
}

}  // namespace

// Every call passes BackendSelect, on any thread, and only factories have a kernel there.
void register_pinned_checks() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || !touches_memory(*op) || op->hasKernelForDispatchKey(DispatchKey::BackendSelect))
      continue;
    register_kernel(name, DispatchKey::BackendSelect,
                    c10::KernelFunction::makeFromBoxedFunction<check_then_run>());
  }
  for (const DispatchKey key : {DispatchKey::AutogradCPU, DispatchKey::CPU}) {
    register_kernel({"aten::resolve_neg", ""}, key,
                    c10::KernelFunction::makeFromBoxedFunction<check_export>());
  }
}

}  // namespace npu::ops
