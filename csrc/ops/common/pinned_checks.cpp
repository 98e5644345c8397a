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

constexpr c10::DispatchKeySet kBackends(c10::DispatchKeySet::FULL_AFTER,
                                        DispatchKey::BackendSelect);

void check_then_run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  check_on_host(op.operator_name().name, op, *stack);
  op.redispatchBoxed(keys & kBackends, stack);
}

// A view runs no kernel, but its gradient does, and is to be listed at this line.
void note_line_then_run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  if (keys.has_backend(c10::BackendComponent::PrivateUse1Bit) && sanitizer::checks_this_thread())
    current_call_stack();
  op.redispatchBoxed(keys & kBackends, stack);
}

// These read the memory themselves, and call resolve_neg last; npu/_sanitized_saving.py does so
// for torch.save.
void check_export(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::string kName = "tolist(), numpy() or torch.save()";
  check_on_host(kName, op, *stack);
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

bool returns_view(const c10::OperatorHandle& op) {
  return std::ranges::any_of(op.schema().returns(), [](const c10::Argument& each) {
    return each.alias_info() != nullptr && !is_written(each);
  });
}

}  // namespace

// Every call passes BackendSelect, on any thread, and only factories have a kernel there.
void register_pinned_checks() {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || op->hasKernelForDispatchKey(DispatchKey::BackendSelect) ||
        op->hasTag(at::Tag::inplace_view) ||
        !(op->hasKernelForDispatchKey(DispatchKey::CPU) || name.name == "aten::copy_")) {
      continue;
    }
    register_kernel(name, DispatchKey::BackendSelect,
                    returns_view(*op)
                        ? c10::KernelFunction::makeFromBoxedFunction<note_line_then_run>()
                        : c10::KernelFunction::makeFromBoxedFunction<check_then_run>());
  }
  for (const DispatchKey key : {DispatchKey::AutogradCPU, DispatchKey::CPU}) {
    register_kernel({"aten::resolve_neg", ""}, key,
                    c10::KernelFunction::makeFromBoxedFunction<check_export>());
  }
}

}  // namespace npu::ops
