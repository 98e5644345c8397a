#include "ops/host/strict.h"

#include "core/check/findings.h"
#include "core/check/sanitizer.h"
#include "core/runtime/errors.h"
#include "driver/host/collectives/card_limits.h"
#include "ops/common/limits.h"
#include "ops/registration.h"

namespace npu::ops {
namespace {

using at::ScalarType;
using at::Tensor;
using c10::OperatorHandle;

constexpr int64_t kMostMatmulDimensions = 6;

constexpr std::string_view kMatrixProducts[] = {
    "aten::mm",       "aten::addmm",
    "aten::addmm_",   "aten::_addmm_activation",
    "aten::bmm",      "aten::addbmm",
    "aten::addbmm_",  "aten::baddbmm",
    "aten::baddbmm_", "aten::mv",
    "aten::addmv",    "aten::addmv_",
    "aten::matmul",   "aten::scaled_dot_product_attention",
};

bool strict = false;

template <typename... Parts>
[[noreturn]] void refuse_call(const OperatorHandle& op, const Parts&... reason) {
  throw host::card_refusal(Module::kOps, op.operator_name().name, ": ", reason...);
}

std::string name_of(ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

bool card_has(ScalarType type) {
  switch (type) {
    case at::kFloat8_e5m2:
    case at::kFloat8_e4m3fn:
    case at::kFloat8_e8m0fnu:
    case at::kHalf:
    case at::kBFloat16:
    case at::kFloat:
    case at::kDouble:
    case at::kComplexHalf:
    case at::kComplexFloat:
    case at::kComplexDouble:
      return true;
    default:
      return c10::isIntegralType(type, /*includeBool=*/true);
  }
}

void check_operand(const OperatorHandle& op, const Tensor& tensor, bool limits_dimensions) {
  if (tensor.layout() != at::kStrided)
    refuse_call(op, "A card has no sparse tensors. Use dense ones.");
  if (!card_has(tensor.scalar_type())) {
    refuse_call(op, "A card has no dtype ", name_of(tensor.scalar_type()), ". Use another.");
  }
  if (limits_dimensions && tensor.dim() > kMostDimensions) {
    refuse_call(op, "A card's operators take at most ", kMostDimensions, " dimensions, but a ",
                "tensor has size ", tensor.sym_sizes(), ". Merge dimensions with .view().");
  }
}

void check_matrix_type(const OperatorHandle& op, ScalarType type) {
  if (type == at::kHalf || type == at::kBFloat16 || type == at::kFloat) return;
  refuse_call(op, "A card multiplies matrices in float16, bfloat16 and float32 only, but got ",
              name_of(type), ". Convert the operands, as with .float().");
}

void check_matmul(const OperatorHandle& op, const Tensor& left, const Tensor& right) {
  if (std::max(left.dim(), right.dim()) <= kMostMatmulDimensions) return;
  refuse_call(op, "A card takes at most ", kMostMatmulDimensions,
              " dimensions here, but got sizes ", left.sym_sizes(), " and ", right.sym_sizes(),
              ". Merge the batch dimensions.");
}

void check_attention(const OperatorHandle& op, const Tensor& query) {
  if (query.dim() != 4 || query.is_nested()) return;
  if (query.sym_size(1) <= kMostHeads && query.sym_size(3) <= kLargestHead) return;
  refuse_call(op, "A card's attention kernel takes at most ", kMostHeads, " heads of at most ",
              kLargestHead, " elements, but got ", query.sym_size(1), " of ", query.sym_size(3),
              ". Use fewer or smaller heads.");
}

// A copy of plain bytes is no operator on a card.
bool copies_plain_bytes(const Tensor& to, const Tensor& from) {
  return to.layout() == at::kStrided && from.layout() == at::kStrided &&
         to.dtype() == from.dtype() && to.sizes() == from.sizes() && to.is_contiguous() &&
         from.is_contiguous();
}

void check_limits(const OperatorHandle& op, std::span<const c10::IValue> arguments) {
  const std::string& name = op.operator_name().name;
  if (name.starts_with("aten::_to_sparse") || name.starts_with("aten::_sparse_")) {
    refuse_call(op, "A card has no sparse tensors. Use dense ones.");
  }
  const auto operand = [&](size_t index) -> const Tensor& { return arguments[index].toTensor(); };
  const bool is_plain_copy = name == "aten::copy_" && copies_plain_bytes(operand(0), operand(1));
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const Tensor& each) { check_operand(op, each, !is_plain_copy); });
  }
  if (std::ranges::count(kMatrixProducts, name) > 0)
    check_matrix_type(op, operand(0).scalar_type());
  if (name == "aten::matmul") check_matmul(op, operand(0), operand(1));
  if (name == "aten::scaled_dot_product_attention") check_attention(op, operand(0));
}

void check_then_decompose(const OperatorHandle& op, torch::jit::Stack* stack) {
  check_card_limits(op, arguments_of(op, *stack));
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

void run_fused(const OperatorHandle& op, torch::jit::Stack* stack) {
  std::optional<findings::FusedKernel> on_a_card;
  if (has_native_kernel(op, arguments_of(op, *stack))) on_a_card.emplace();
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
}

}  // namespace

void start_strict_mode() {
  if (strict || !host::wants_strict_mode()) return;
  strict = true;
  // No kernel sees these, since they are split into other operators, above autograd if it is on.
  for (auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    torch::Library& aten = open_library("aten", key);
    for (const char* name : {"matmul", "matmul.out", "scaled_dot_product_attention"}) {
      aten.impl(name, torch::CppFunction::makeFromBoxedFunction<check_then_decompose>());
    }
  }
}

void mark_fused_kernels() {
  if (!strict && !sanitizer::is_on()) return;
  for (const std::string& name : native_operators()) {
    if (!name.starts_with("npu::")) continue;
    register_kernel({name, ""}, c10::DispatchKey::PrivateUse1,
                    c10::KernelFunction::makeFromBoxedFunction<run_fused>());
  }
}

bool is_strict() {
  return strict;
}

void check_card_limits(const OperatorHandle& op, std::span<const c10::IValue> arguments) {
  try {
    check_limits(op, arguments);
  } catch (const Error& refusal) {
    if (!findings::is_on()) raise(refusal);
    return findings::report_refusal(refusal.message());
  }
  if (!findings::FusedKernel::is_running()) dry_run_on_cann(op, arguments);
}

}  // namespace npu::ops
