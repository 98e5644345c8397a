#include "ops/common/checked_kernel.h"

#include "core/check/findings.h"
#include "core/runtime/stream_capture.h"

namespace npu::ops {
namespace {

// Some schemas say what the operator does only with certain other arguments.
bool writes(const c10::FunctionSchema& schema, std::span<const c10::IValue> values,
            const c10::Argument& argument) {
  if (!is_updated(argument)) return false;
  if (argument.name() == "grads") {
    const auto scale = schema.argumentIndexWithName("grad_scale");
    return !scale || (values[*scale].isTensor() && values[*scale].toTensor().defined());
  }
  if (!argument.name().starts_with("running_")) return true;
  if (schema.name().ends_with("_backward") || schema.name().ends_with("_no_training")) return false;
  const auto training = schema.argumentIndexWithName("training");
  return !training || values[*training].toBool();
}

bool has_float64(std::span<const c10::IValue> values) {
  bool is_found = false;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const at::Tensor& each) {
      is_found |=
          each.is_privateuseone() && c10::toRealValueType(each.scalar_type()) == at::kDouble;
    });
  }
  return is_found;
}

}  // namespace

std::vector<sanitizer::Operand> operands_of(const c10::FunctionSchema& schema,
                                            std::span<const c10::IValue> arguments,
                                            c10::DeviceType type) {
  std::vector<sanitizer::Operand> operands;
  if (schema.name() == "aten::is_set_to") return operands;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    for_each_tensor(arguments[i], [&](const at::Tensor& each) {
      if (each.device().type() != type) return;
      sanitizer::add_operand(operands, each, writes(schema, arguments, argument),
                             "`" + argument.name() + "`");
    });
  }
  return operands;
}

void CheckedKernel::check_arguments(const c10::FunctionSchema& schema, c10::DeviceIndex device,
                                    std::span<const c10::IValue> arguments) {
  if (findings::is_on()) {
    findings::count_step();
    takes_float64_ = has_float64(arguments);
  }
  operation_ = {schema.name(), current_stream(device), current_call_stack()};
  arguments_ = operands_of(schema, arguments, kNpu);
  check_races(*operation_, arguments_);
}

void CheckedKernel::check_results(std::span<const c10::IValue> results) const {
  std::vector<sanitizer::Operand> fresh;
  for (const c10::IValue& result : results) {
    for_each_tensor(result, [&](const at::Tensor& each) {
      if (each.is_privateuseone()) sanitizer::add_operand(fresh, each, true, "its result");
    });
  }
  std::erase_if(fresh, [&](const sanitizer::Operand& result) {
    return std::ranges::any_of(arguments_, [&](const sanitizer::Operand& argument) {
      return argument.extent.base == result.extent.base;
    });
  });
  if (!fresh.empty()) check_races(*operation_, fresh);
  if (findings::is_on() && (takes_float64_ || has_float64(results))) {
    findings::report({findings::Kind::kFloat64, operation_->name});
  }
}

}  // namespace npu::ops
