#include "distributed/backend/emulated_collective.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include "core/runtime/stream.h"
#include "distributed/backend/dtypes.h"

namespace npu::hccl {
namespace {

using at::Tensor;
using driver::Kind;
using driver::Reduction;
using driver::Span;

at::ScalarType wider(at::ScalarType type) {
  if (type == at::kByte || type == at::kShort || type == at::kUInt16) return at::kInt;
  return type == at::kUInt32 ? at::kLong : type == at::kBFloat16 ? at::kFloat : type;
}

at::ScalarType type_of(const Request& request) {
  return (request.inputs.empty() ? request.outputs : request.inputs).front().scalar_type();
}

// For a reduction that the driver lacks.
std::optional<Route> find_route(const driver::Communicator& communicator, const Request& request) {
  at::ScalarType type = type_of(request);
  Reduction reduction = request.operation.reduction;
  if (reduction == Reduction::kAverage || reduction == Reduction::kScaledSum) {
    if (at::isIntegralType(type, /*includeBool=*/true)) return std::nullopt;
    reduction = Reduction::kSum;
  }
  if (type == at::kBool) {
    const bool is_or = reduction == Reduction::kSum || reduction == Reduction::kMax;
    std::tie(type, reduction) = std::pair(at::kChar, is_or ? Reduction::kMax : Reduction::kMin);
  } else if ((type == at::kComplexFloat || type == at::kComplexDouble) &&
             reduction == Reduction::kSum) {
    type = c10::toRealValueType(type);
  }
  // A sum of fp16 overflows long before its mean does.
  const bool is_half_mean = type == at::kHalf && request.operation.reduction == Reduction::kAverage;
  for (const at::ScalarType sent_as : {is_half_mean ? at::kFloat : type, wider(type)}) {
    if (communicator.can_reduce(dtype_of(sent_as), reduction))
      return Route{type, sent_as, reduction};
  }
  return std::nullopt;
}

bool lie_together(const std::vector<Span>& spans, size_t element_size) {
  const std::byte* end = nullptr;
  for (const auto& [data, count] : spans) {
    if (count == 0) continue;
    if (end != nullptr && data != end) return false;
    end = static_cast<const std::byte*>(data) + count * element_size;
  }
  return true;
}

// Only these may leave a rank's own part where it is.
bool must_part(const driver::Operation& operation) {
  if (operation.kind == Kind::kAllReduce || operation.kind == Kind::kReduce ||
      operation.kind == Kind::kBroadcast || operation.kind == Kind::kAllGather) {
    return false;
  }
  return std::ranges::any_of(operation.inputs, [&](const Span& input) {
    return input.count > 0 && std::ranges::count(operation.outputs, input.data, &Span::data) > 0;
  });
}

}  // namespace

bool choose_route(const driver::Communicator& communicator, Request& request) {
  const driver::Operation& operation = request.operation;
  request.emulation.reset();
  if (operation.reduction != Reduction::kNone &&
      !communicator.can_reduce(operation.dtype, operation.reduction)) {
    request.emulation = find_route(communicator, request);
    return request.emulation.has_value();
  }
  if (communicator.needs_packed_spans() &&
      (!lie_together(operation.inputs, operation.dtype.size) ||
       !lie_together(operation.outputs, operation.dtype.size) || must_part(operation))) {
    request.emulation = Route{type_of(request), type_of(request), operation.reduction};
  }
  return true;
}

EmulatedCollective::EmulatedCollective(const Request& request, int group_size)
    : device_(kNpu, request.device), operation_(request.operation) {
  const Route route = request.emulation.value();
  const Reduction asked = std::exchange(operation_.reduction, route.reduction);
  seen_as_ = route.seen_as;
  if (asked == Reduction::kAverage && route.reduction != asked) divisor_ = group_size;
  const bool scales = asked == Reduction::kScaledSum && route.reduction != asked;
  const size_t size = c10::elementSize(seen_as_);
  for (auto* spans : {&operation_.inputs, &operation_.outputs}) {
    for (Span& span : *spans) span.count *= operation_.dtype.size / size;
  }
  operation_.dtype = dtype_of(route.sent_as);
  outputs_ = operation_.outputs;

  const bool converts = route.sent_as != seen_as_;
  const bool overwrites_input = operation_.kind == Kind::kAllReduce;
  if (converts || (scales && !overwrites_input) || !lie_together(operation_.inputs, size) ||
      must_part(operation_)) {
    const std::vector<Span> inputs = operation_.inputs;
    packed_inputs_ = pack(operation_.inputs, route.sent_as);
    int64_t start = 0;
    for (const Span& span : inputs) {
      copy(packed_inputs_.narrow(0, std::exchange(start, start + span.count), span.count),
           view(span));
    }
  }
  if (scales)
    (packed_inputs_.defined() ? packed_inputs_ : view(operation_.inputs.front()))
        .mul_(operation_.scale);
  if (converts || !lie_together(outputs_, size))
    packed_outputs_ = pack(operation_.outputs, route.sent_as);
}

void EmulatedCollective::finish() const {
  if (divisor_ != 1 && packed_outputs_.defined()) packed_outputs_.div_(divisor_);
  int64_t start = 0;
  for (const Span& span : outputs_) {
    const Tensor output = view(span);
    if (packed_outputs_.defined())
      copy(output, packed_outputs_.narrow(0, std::exchange(start, start + span.count), span.count));
    else if (divisor_ != 1)
      output.div_(divisor_);
  }
}

// A tensor of its own, so that autograd sees no write.
Tensor EmulatedCollective::view(const Span& span) const {
  const auto options = at::device(device_).dtype(seen_as_);
  if (span.count == 0) return at::empty({0}, options);
  return at::from_blob(
      span.data, {static_cast<int64_t>(span.count)}, [](void*) {}, options, device_);
}

Tensor EmulatedCollective::pack(std::vector<Span>& spans, at::ScalarType type) const {
  int64_t total = 0;
  for (const Span& span : spans) total += static_cast<int64_t>(span.count);
  const Tensor packed = at::empty({total}, at::device(device_).dtype(type));
  auto* next = static_cast<std::byte*>(packed.mutable_data_ptr());
  for (Span& span : spans)
    span.data = std::exchange(next, next + span.count * packed.element_size());
  return packed;
}

void EmulatedCollective::copy(const Tensor& destination, const Tensor& source) const {
  if (destination.dtype() != source.dtype()) return void(destination.copy_(source));
  driver_stream(current_stream(device_.index()))
      .copy(destination.mutable_data_ptr(), source.const_data_ptr(), source.nbytes(),
            driver::CopyKind::kDeviceToDevice);
}

}  // namespace npu::hccl
