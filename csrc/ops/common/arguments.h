// The arguments of a boxed call.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "core/generator.h"

namespace npu::ops {

inline std::span<c10::IValue> arguments_of(const c10::OperatorHandle& op,
                                           torch::jit::Stack& stack) {
  return std::span(stack).last(op.schema().arguments().size());
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

// Batch norm's schemas do not say that it updates its statistics.
inline bool is_updated(const c10::Argument& argument) {
  return is_written(argument) || argument.name() == "running_mean" ||
         argument.name() == "running_var";
}

inline bool is_generator(const c10::IValue& value, const c10::Argument& argument) {
  return value.isGenerator() || (value.isNone() && argument.name() == "generator");
}

inline bool is_tensor_list(const c10::IValue& value) {
  return value.isList() && (value.isTensorList() || value.isOptionalTensorList());
}

template <typename Visit>
void for_each_tensor(const c10::IValue& value, Visit visit) {
  const auto items = is_tensor_list(value) ? value.toListRef() : c10::ArrayRef<c10::IValue>(value);
  for (const c10::IValue& item : items) {
    if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
  }
}

// Lists are rebuilt, because the caller may share them.
template <typename Convert>
void convert_tensors(c10::IValue& value, Convert convert) {
  if (value.isTensor()) {
    value = convert(std::move(value).toTensor());
  } else if (is_tensor_list(value)) {
    c10::impl::GenericList old = std::move(value).toList();
    c10::impl::GenericList converted(old.elementType());
    converted.reserve(old.size());
    const bool is_ours = old.use_count() == 1;
    for (size_t i = 0; i < old.size(); ++i) {
      c10::IValue item = is_ours ? old.extract(i) : old.get(i);
      converted.push_back(item.isTensor() ? convert(std::move(item).toTensor()) : std::move(item));
    }
    value = std::move(converted);
  }
}

struct Placement {
  std::optional<c10::Device> device;
  std::optional<c10::Device> other;  // Of a tensor that should be on `device` and is not.
};

Placement locate(const c10::FunctionSchema& schema, std::span<const c10::IValue> values);
// Throws unless there is one.
c10::Device common_device(const c10::OperatorHandle& op, std::span<const c10::IValue> values);

// For a CPU kernel that draws at this position.
at::Generator cpu_generator(RandomPosition position);
// Replaces a device or a generator by the CPU's, for a CPU kernel. False for other arguments.
bool redirect_to_cpu(c10::IValue& value, const c10::Argument& argument, c10::DeviceIndex device);

}  // namespace npu::ops
