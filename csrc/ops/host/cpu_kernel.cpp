#include "ops/host/cpu_kernel.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include <span>

#include "core/errors.h"
#include "core/generator.h"
#include "core/storage.h"
#include "core/switches.h"
#include "ops/arguments.h"
#include "ops/host/cpu_views.h"
#include "ops/host/inspection.h"
#include "ops/host/strict.h"

namespace npu::ops {
namespace {

using at::Tensor;
using c10::Argument;
using c10::IValue;

constexpr c10::DispatchKeySet kCpuKeys(c10::DispatchKey::CPU);

// As on a card: scalars, indices and lengths may stay on the CPU.
bool may_be_on_cpu(const Tensor& tensor, const Argument& argument, const IValue& value) {
  if (!tensor.is_cpu() || is_written(argument)) return false;
  const std::string& name = argument.name();
  return tensor.dim() == 0 || value.isOptionalTensorList() || name == "scalars" ||
         name.ends_with("lengths");
}

struct Placement {
  std::optional<c10::Device> device;
  std::optional<c10::Device> other;  // Of a tensor that should be on `device` and is not.
};

Placement locate(const c10::FunctionSchema& schema, std::span<const IValue> values) {
  Placement placement;
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i].isDevice() && values[i].toDevice().type() == kNpu && !placement.device) {
      placement.device = c10::Device(kNpu, checked_index(values[i].toDevice().index()));
    }
    for_each_tensor(values[i], [&](const Tensor& tensor) {
      if (tensor.is_privateuseone() && !placement.device) placement.device = tensor.device();
      if (tensor.device() != placement.device &&
          !may_be_on_cpu(tensor, schema.arguments()[i], values[i])) {
        placement.other = tensor.device();
      }
    });
  }
  if (!placement.device) placement.device = c10::Device(kNpu, checked_index(-1));
  return placement;
}

// The CPU's kernels draw from a Mersenne Twister. Seeding it would use only 32 bits, and a long
// run would repeat dropout masks, so Philox fills its whole state.
at::Generator cpu_generator(RandomPosition position) {
  at::Philox4_32 philox(position.seed, /*subsequence=*/position.offset);
  at::mt19937 engine;
  at::mt19937_data_pod data = engine.data();
  for (uint32_t& word : data.state_) word = philox();
  engine.set_data(data);
  at::Generator generator = at::detail::createCPUGenerator();
  generator.get<at::CPUGeneratorImpl>()->set_engine(engine);
  return generator;
}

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

void run_on(DeviceIndex device, const c10::OperatorHandle& op, torch::jit::Stack& stack,
            c10::DispatchKeySet keys = kCpuKeys) {
  if (is_strict()) check_card_limits(op, arguments_of(op, stack));
  if (sync_debug_mode() != SyncDebugMode::kOff && reads_back(op, arguments_of(op, stack))) {
    note_synchronization();
  }
  const std::vector<Argument>& arguments = op.schema().arguments();
  const size_t base = stack.size() - arguments.size();
  const Launch launch(device);
  CpuViews views(launch);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(arguments[i])) continue;
    for_each_tensor(stack[base + i], [](const Tensor& each) {
      if (each.has_storage()) prepare_for_writing(each.storage());
    });
  }
  for (size_t i = 0; i < arguments.size(); ++i) {
    IValue& value = stack[base + i];
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isGenerator() || (value.isNone() && arguments[i].name() == "generator")) {
      value = cpu_generator(draw_position(value.toOptional<at::Generator>(), device));
    } else {
      convert_tensors(value, [&](Tensor tensor) {
        const bool on_device = tensor.defined() && tensor.is_privateuseone();
        return on_device ? views.view(tensor, is_written(arguments[i])) : std::move(tensor);
      });
    }
  }
  if (Inspection::is_wanted()) {
    Inspection inspection(op, device, arguments_of(op, stack));
    op.redispatchBoxed(keys, &stack);
    inspection.finish(std::span(stack).subspan(base));
  } else {
    op.redispatchBoxed(keys, &stack);
  }
  views.write_back();
  for (size_t i = base; i < stack.size(); ++i) {
    convert_tensors(stack[i], [&](Tensor result) { return views.adopt(std::move(result)); });
  }
}

}  // namespace

void run_cpu_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_cpu_kernel_for(c10::DispatchKey::CPU, op, stack);
}

void run_cpu_kernel_for(c10::DispatchKey key, const c10::OperatorHandle& op,
                        torch::jit::Stack* stack) {
  const auto [device, other] = locate(op.schema(), arguments_of(op, *stack));
  if (other) {
    raise(ops_error(Code::kParam, "Expected all tensors to be on the same device, but found at ",
                    "least two devices, ", *device, " and ", *other, ", in ", op.operator_name(),
                    ". Move them to one device with .to()."));
  }
  if (!op.hasComputedKernelForDispatchKey(key)) {
    raise(ops_error(Code::kNotSupported, "The operator ", op.operator_name(),
                    " is not available on the host driver, because it has no ", key, " kernel."));
  }
  run_on(device->index(), op, *stack, c10::DispatchKeySet(key));
}

void copy_on_host(const Tensor& destination, const Tensor& source) {
  if (is_strict() || Inspection::is_wanted()) {
    static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
    torch::jit::Stack stack{destination, source, false};
    return run_on(destination.device().index(), copy, stack);
  }
  const Launch launch(destination.device().index());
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
  if (other || has_cpu_list_item) return op.redispatchBoxed(kCpuKeys, stack);
  // Those operators would have told autograd about each write.
  for (size_t i = 0; i < values.size(); ++i) {
    if (!is_written(op.schema().arguments()[i])) continue;
    for_each_tensor(values[i],
                    [](const Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); });
  }
  run_on(device->index(), op, *stack);
}

}  // namespace npu::ops
