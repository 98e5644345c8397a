#include "ops/common/arguments.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include "core/generator.h"
#include "core/memory/allocator.h"
#include "core/memory/safety.h"
#include "core/runtime/errors.h"

namespace npu::ops {
namespace {

using at::Tensor;
using c10::Argument;
using c10::IValue;

// As on a card: scalars, indices and lengths may stay on the CPU.
bool may_be_on_cpu(const Tensor& tensor, const Argument& argument, const IValue& value) {
  if (!tensor.is_cpu() || is_written(argument)) return false;
  const std::string& name = argument.name();
  return tensor.dim() == 0 || value.isOptionalTensorList() || name == "scalars" ||
         name.ends_with("lengths");
}

bool is_overwritten(const c10::FunctionSchema& schema, size_t index) {
  static constexpr std::string_view kOverwriteSelf[] = {
      "aten::copy_",      "aten::fill_",          "aten::zero_",
      "aten::normal_",    "aten::uniform_",       "aten::random_",
      "aten::bernoulli_", "aten::_foreach_copy_", "aten::_foreach_zero_"};
  return schema.arguments()[index].is_out() ||
         (index == 0 && std::ranges::count(kOverwriteSelf, schema.name()) > 0);
}

void check_safety(const c10::FunctionSchema& schema, std::span<const IValue> values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (is_overwritten(schema, i)) continue;
    for_each_tensor(values[i], [&](const Tensor& each) { refuse_unsafe(each, schema.name()); });
  }
  for (size_t i = 0; i < values.size(); ++i) {
    if (is_overwritten(schema, i)) for_each_tensor(values[i], mark_safe);
  }
}

}  // namespace

Placement locate(const c10::FunctionSchema& schema, std::span<const IValue> values) {
  if (allocator().has_unsafe_memory()) check_safety(schema, values);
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

c10::Device common_device(const c10::OperatorHandle& op, std::span<const IValue> values) {
  const auto [device, other] = locate(op.schema(), values);
  if (other) {
    raise(ops_error(Code::kParam, "Expected all tensors to be on the same device, but found at ",
                    "least two devices, ", *device, " and ", *other, ", in ", op.operator_name(),
                    ". Move them to one device with .to()."));
  }
  return *device;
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

bool redirect_to_cpu(IValue& value, const Argument& argument, c10::DeviceIndex device) {
  if (value.isDevice()) {
    value = c10::Device(c10::kCPU);
  } else if (is_generator(value, argument)) {
    value = cpu_generator(draw_position(value.toOptional<at::Generator>(), device));
  } else {
    return false;
  }
  return true;
}

}  // namespace npu::ops
