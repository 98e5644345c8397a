#include "ops/host/cpu_kernel.h"

#include <span>

#include "core/check/findings.h"
#include "core/memory/storage.h"
#include "core/runtime/errors.h"
#include "core/runtime/runtime_options.h"
#include "ops/common/arguments.h"
#include "ops/common/checked_kernel.h"
#include "ops/host/cpu_views.h"
#include "ops/host/kernel_controls.h"
#include "ops/host/kernel_step.h"
#include "ops/host/strict.h"

namespace npu::ops {
namespace {

using at::Tensor;
using c10::Argument;
using c10::IValue;

// Whether a card would wait for its stream, to learn a value or the size of a result.
bool reads_back(const c10::OperatorHandle& op, std::span<const IValue> values) {
  const std::string& name = op.operator_name().name;
  if (name == "aten::repeat_interleave") return values.back().isNone();  // Its `output_size`.
  if (name != "aten::index") {
    return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
  }
  bool has_mask = false;
  for_each_tensor(values[1], [&](const Tensor& index) {
    has_mask |= index.is_privateuseone() && index.element_size() == 1;
  });
  return has_mask;
}

// Whether the cann driver's kernel would wait besides, for a copy or to read a number.
bool waits_on_cann(const c10::OperatorHandle& op, std::span<const IValue> values) {
  const std::string& name = op.operator_name().name;
  bool waits = false;
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    const bool fills = name != "aten::index" && values[1].toListRef().size() == 1 &&
                       values[2].toTensor().dim() == 0 && !values[3].toBool();
    for_each_tensor(values[1], [&](const Tensor& index) {
      waits |= index.is_cpu() || (index.scalar_type() == at::kBool && !fills);
    });
  } else if (name.starts_with("aten::_fused_")) {
    for (const char* number : {"lr", "found_inf"}) {
      if (const auto index = op.schema().argumentIndexWithName(number)) {
        for_each_tensor(values[*index], [&](const Tensor& each) { waits |= !each.is_cpu(); });
      }
    }
  }
  return waits;
}

void run_now(DeviceIndex device, const c10::OperatorHandle& op, torch::jit::Stack& stack,
             c10::DispatchKeySet keys) {
  if (is_strict()) check_card_limits(op, arguments_of(op, stack));
  const bool waits = (sync_debug_mode() != SyncDebugMode::kOff || sanitizer::is_on()) &&
                     reads_back(op, arguments_of(op, stack));
  if (waits) note_synchronization();
  const bool costs_a_wait =
      findings::is_on() && !waits && waits_on_cann(op, arguments_of(op, stack));
  if (costs_a_wait) findings::report({findings::Kind::kSynchronization, op.operator_name().name});
  const CheckedKernel checked(op, device, arguments_of(op, stack));
  const std::vector<Argument>& arguments = op.schema().arguments();
  const size_t base = stack.size() - arguments.size();
  const Launch launch(device, op.operator_name().name);
  CpuViews views(launch);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(arguments[i])) continue;
    for_each_tensor(stack[base + i], [](const Tensor& each) {
      if (each.has_storage()) prepare_for_writing(each.storage());
    });
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    IValue& value = stack[base + i];
    if (!redirect_to_cpu(value, arguments[i], device)) {
      convert_tensors(value, [&](Tensor tensor) {
        const bool on_device = tensor.defined() && tensor.is_privateuseone();
        if (!on_device) return tensor;
        Tensor view = views.view(tensor, is_written(arguments[i]));
        // Sparse kernels look at this, to leave out what only backward would read.
        if (keys != kCpuKeys && tensor.requires_grad()) view.set_requires_grad(true);
        return view;
      });
    }
  }
  call_cpu_kernel(device, op, stack, keys);
  views.write_back();
  for (size_t i = base; i < stack.size(); ++i) {
    convert_tensors(stack[i], [&](Tensor result) { return views.adopt(std::move(result)); });
  }
  checked.finish(std::span(stack).subspan(base));
  if (waits) note_host_wait(launch.stream(), op.operator_name().name);
}

void run_on(DeviceIndex device, const c10::OperatorHandle& op, torch::jit::Stack& stack,
            c10::DispatchKeySet keys = kCpuKeys) {
  const auto capture = current_capture(device);
  // What a kernel launches from inside, it launches again when it is replayed.
  if (!capture || Launch::is_running()) return run_now(device, op, stack, keys);
  if (reads_back(op, arguments_of(op, stack))) {
    capture->refuse(concat("Reading a value or a size back from the device, as ",
                           op.operator_name(), " does,"));
  }
  capture_kernel(*capture, device, op, stack, [&] { run_now(device, op, stack, keys); });
}

}  // namespace

void call_cpu_kernel(DeviceIndex device, const c10::OperatorHandle& op, torch::jit::Stack& stack,
                     c10::DispatchKeySet keys) {
  if (!KernelControls::is_wanted()) return op.redispatchBoxed(keys, &stack);
  const size_t base = stack.size() - op.schema().arguments().size();
  KernelControls controls(op, device, arguments_of(op, stack));
  op.redispatchBoxed(keys, &stack);
  controls.finish(std::span(stack).subspan(base));
}

void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_cpu_kernel_for(c10::DispatchKey::CPU, op, stack);
}

void run_cpu_kernel_for(c10::DispatchKey key, const c10::OperatorHandle& op,
                        torch::jit::Stack* stack) {
  const c10::Device device = common_device(op, arguments_of(op, *stack));
  if (!op.hasComputedKernelForDispatchKey(key)) {
    raise(ops_error(Code::kNotSupported, "The operator ", op.operator_name(),
                    " is not available on the host driver, because it has no ", key, " kernel."));
  }
  run_on(device.index(), op, *stack, c10::DispatchKeySet(key));
}

void copy_on_host(const Tensor& destination, const Tensor& source) {
  if (is_strict() || KernelControls::is_wanted() || current_capture(destination.device().index())) {
    static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
    torch::jit::Stack stack{destination, source, false};
    return run_on(destination.device().index(), copy, stack);
  }
  const Launch launch(destination.device().index(), "copy_");
  CpuViews views(launch);
  const Tensor written = views.view(destination, /*is_written=*/true);
  written.copy_(views.view(source, /*is_written=*/false));
}

void run_cpu_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto values = arguments_of(op, *stack);
  const auto [device, other] = locate(op.schema(), values);
  bool has_cpu_list_item = false;
  for (const IValue& value : values) {
    if (!value.isTensorList()) continue;
    for_each_tensor(value, [&](const Tensor& tensor) { has_cpu_list_item |= tensor.is_cpu(); });
  }
  // The CPU's foreach kernels are loops over ordinary operators, which then dispatch one by one.
  // Strict mode wants to see those, as a card does.
  if (other || has_cpu_list_item || is_strict()) return op.redispatchBoxed(kCpuKeys, stack);
  // Those operators would have told autograd about each write.
  for (size_t i = 0; i < values.size(); ++i) {
    if (!is_written(op.schema().arguments()[i])) continue;
    for_each_tensor(values[i],
                    [](const Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); });
  }
  run_on(device->index(), op, *stack);
}

}  // namespace npu::ops
