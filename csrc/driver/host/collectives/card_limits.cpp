#include "driver/host/collectives/card_limits.h"

#include <algorithm>

#include "util/settings.h"

namespace npu::host {
namespace {

using driver::Arithmetic;
using driver::Kind;
using driver::Operation;
using driver::Reduction;

constexpr uint64_t kMostElements = (uint64_t{1} << 35) - 1;

template <typename... Parts>
[[noreturn]] void refuse(const Operation& operation, const Parts&... reason) {
  throw card_refusal(Module::kDist, "hccl ", name_of(operation.kind), ": ", reason...);
}

bool has_type(const Operation& operation, std::initializer_list<Arithmetic> types) {
  return std::ranges::count(types, operation.dtype.arithmetic) > 0;
}

void check_reduction(const Operation& operation) {
  using enum Arithmetic;
  const bool scatters = operation.kind == Kind::kReduceScatter;
  const bool is_product = operation.reduction == Reduction::kProduct;
  const bool is_widened = !scatters && has_type(operation, {kBool, kUInt8});
  if (!is_widened &&
      !has_type(operation, {kInt8, kInt16, kInt32, kInt64, kFloat16, kBFloat16, kFloat32})) {
    refuse(operation, "HCCL cannot reduce ", operation.dtype.name,
           ". Use float32, float16, bfloat16 or a signed integer type.");
  }
  if (is_product && has_type(operation, {kInt16, kBFloat16})) {
    refuse(operation, "HCCL has no PRODUCT of ", operation.dtype.name, ". Use a wider type.");
  }
  if (scatters && !even_count(operation) && (is_product || has_type(operation, {kInt64}))) {
    refuse(operation, "With uneven pieces HCCL takes neither PRODUCT nor int64. Pad the pieces.");
  }
}

}  // namespace

bool wants_strict_mode() {
  return settings::flag("TORCH_NPU_HOST_STRICT").value_or(false);
}

void check_card_limits(const Operation& operation, int rank) {
  using enum Arithmetic;
  if (operation.kind == Kind::kBarrier) return;
  if (operation.reduction != Reduction::kNone) check_reduction(operation);
  if (has_type(operation, {kOpaque, kComplex64, kComplex128})) {
    refuse(operation, "HCCL cannot move ", operation.dtype.name, ". Use .view(torch.uint8).");
  }
  if (is_p2p(operation.kind) && operation.peer == rank) {
    refuse(operation, "A rank cannot send to itself. Copy the tensor instead.");
  }
  for (const auto* spans : {&operation.inputs, &operation.outputs}) {
    for (const driver::Span& span : *spans) {
      if (span.count <= kMostElements) continue;
      refuse(operation, "HCCL takes at most ", kMostElements, " elements, but got ", span.count,
             ". Send it in pieces.");
    }
  }
}

}  // namespace npu::host
