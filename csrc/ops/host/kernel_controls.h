// What the operator controls do around a kernel: dump it, time it, and saturate its results.
#pragma once

#include "ops/common/arguments.h"
#include "ops/host/dump.h"
#include "ops/host/fault_injection.h"

namespace npu::ops {

// Lives inside a Launch, and sees the CPU's views of the tensors.
class KernelControls {
 public:
  // Whether any control is on, or any fault is to be injected.
  static bool is_wanted();

  KernelControls(const c10::OperatorHandle& op, int device, std::span<const c10::IValue> arguments);
  void finish(std::span<const c10::IValue> results);

 private:
  const c10::OperatorHandle& op_;
  const int device_;
  std::shared_ptr<Dump> dump_;  // Null if this call is not dumped.
  Dump::Entries entries_;
  std::vector<c10::IValue> written_;  // The outputs of an operator that returns nothing.
  bool saturates_ = false;
  std::optional<FaultInjection> injection_;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace npu::ops
