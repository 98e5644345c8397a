#include "distributed/backend/input_checks.h"

#include "core/memory/safety.h"
#include "core/runtime/stream_capture.h"

namespace npu::hccl {
namespace {

c10::ArrayRef<at::Tensor> tensors_read(const Request& request) {
  if (request.operation.inputs.empty()) return {};
  if (request.operation.kind == driver::Kind::kBroadcast) return request.outputs;
  return request.inputs;
}

}  // namespace

bool reads_nan(const Request& request) {
  if (request.operation.dtype.arithmetic < driver::Arithmetic::kFloat16) return false;
  const at::NoGradGuard no_grad;
  return std::ranges::any_of(tensors_read(request), [](const at::Tensor& tensor) {
    return tensor.isnan().any().item<bool>();
  });
}

void check_safety(const Request& request) {
  for (const at::Tensor& tensor : tensors_read(request))
    refuse_unsafe(tensor, name_of(request.operation.kind));
  std::ranges::for_each(request.outputs, mark_safe);
}

void check_races(const Request& request, c10::Stream stream, const CallStack* stack, bool async) {
  std::vector<sanitizer::Operand> operands;
  for (const at::Tensor& each : tensors_read(request)) {
    sanitizer::add_operand(operands, each, /*is_written=*/false, "an input");
  }
  const bool only_sends =
      request.operation.outputs.empty() ||
      (request.operation.kind == driver::Kind::kBroadcast && !request.operation.inputs.empty());
  if (!only_sends) {
    for (const at::Tensor& each : request.outputs) {
      sanitizer::add_operand(operands, each, /*is_written=*/true, "an output");
    }
  }
  npu::check_races({std::string(name_of(request.operation.kind)), stream, stack, async}, operands);
}

}  // namespace npu::hccl
