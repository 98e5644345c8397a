// Shows a kernel's tensors to the sanitizer and to `torch-npu check`, if they are on.
#pragma once

#include "core/check/sanitizer.h"
#include "ops/common/arguments.h"

namespace npu::ops {

// The tensors of one kind of device whose memory the call reads or writes.
std::vector<sanitizer::Operand> operands_of(const c10::FunctionSchema& schema,
                                            std::span<const c10::IValue> arguments,
                                            c10::DeviceType type);

class CheckedKernel {
 public:
  // Before the kernel runs.
  CheckedKernel(const c10::OperatorHandle& op, c10::DeviceIndex device,
                std::span<const c10::IValue> arguments) {
    if (sanitizer::checks_this_thread()) check_arguments(op.schema(), device, arguments);
  }

  void finish(std::span<const c10::IValue> results) const {
    if (operation_) check_results(results);
  }

 private:
  void check_arguments(const c10::FunctionSchema& schema, c10::DeviceIndex device,
                       std::span<const c10::IValue> arguments);
  void check_results(std::span<const c10::IValue> results) const;

  std::optional<sanitizer::Operation> operation_;
  std::vector<sanitizer::Operand> arguments_;
  bool takes_float64_ = false;
};

}  // namespace npu::ops
