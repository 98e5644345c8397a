// Mixtures of experts: sorting tokens, and products over groups whose sizes only the device knows.
// A call that these decline goes to the operator's definition, which loops on the host.
#include <ATen/ops/cat.h>

#include "ops/cann/assertions.h"
#include "ops/cann/kernels/kernels.h"

namespace npu::ops::aclnn {
namespace {

constexpr int64_t kMostChoices = 512, kMostRoutes = (1 << 24) - 2;
constexpr int64_t kMostGroups = 1024, kLongestRow = 65535;
constexpr int64_t kByRows = 0, kByContraction = 2, kOneOutput = 3, kEnds = 0, kCounts = 1;

bool are_on_device_with_data(const Call& call) {
  return has_data(call) && is_on_device(call);
}

// A product over groups of rows, or over parts of the dimension that is contracted.
struct GroupedProduct {
  bool is_by_rows() const { return right.dim() == 3; }

  bool fits() const {
    return left.dim() == 2 && (right.dim() == 2 || right.dim() == 3) && groups.defined() &&
           groups.dim() == 1 && has(kIndices, groups.scalar_type()) &&
           groups.size(0) <= kMostGroups && (kind == kEnds || kind == kCounts) &&
           left.dtype() == right.dtype() && left.size(1) == right.size(-2) &&
           (!is_by_rows() || right.size(0) == groups.size(0)) &&
           std::max(right.size(-1), left.size(is_by_rows() ? 1 : 0)) <= kLongestRow &&
           (!bias.defined() ||
            (is_by_rows() && bias.sizes() == Ints({groups.size(0), right.size(2)})));
  }

  // The vendor's kernel does not check them. After a mistake, every group is empty.
  Tensor checked_ends(const Call& call) const {
    const int64_t total = left.size(is_by_rows() ? 0 : 1);
    const Tensor ends = kind == kCounts ? groups.cumsum(0) : groups.to(at::kLong);
    if (const auto known = known_values(kind == kCounts ? ends : groups);
        known && known->is_ascending && known->lowest >= 0 && known->highest <= total) {
      return ends;
    }
    const Tensor bounds = at::cat({fresh(ends, {1}).zero_(), ends, fresh(ends, {1}).fill_(total)});
    const Tensor is_wrong = bounds.slice(0, 1).lt(bounds.slice(0, 0, -1)).any();
    assert_none(
        is_wrong,
        call.schema.name() +
            " was given a group of a negative size, or groups that cover more than there is.");
    return bounds.slice(0, 1, -1).masked_fill_(is_wrong, 0);
  }

  Tensor run(const Call& call) const {
    GroupedMatmulV4.require();
    // The kernel writes neither the rows beyond the last group, nor the product of an empty one.
    const Tensor out = is_by_rows() ? fresh(left, {left.size(0), right.size(2)})
                                    : fresh(left, {groups.size(0), left.size(0), right.size(1)});
    // It reads from the strides what is transposed. In a contraction the left must be.
    const Tensor x = is_by_rows()
                         ? left.contiguous()
                         : left.t().contiguous().as_strided(left.sizes(), {1, left.size(0)});
    const bool keeps = is_by_rows() && right.mT().is_contiguous();
    const Dtype bias_type = left.scalar_type() == at::kHalf ? at::kHalf : at::kFloat;
    const Tensor added = converted(bias, bias_type);
    GroupedMatmulV4(x, keeps ? right : right.contiguous(), added.defined() ? List(added) : List(),
                    {}, {}, {}, {}, {}, checked_ends(call), {}, {}, {}, kOneOutput,
                    is_by_rows() ? kByRows : kByContraction, kEnds, /*activation=*/0,
                    List(out.zero_()), {}, {});
    return out;
  }

  Tensor left, right, bias, groups;
  int64_t kind = kEnds;
};

GroupedProduct grouped_product(const Call& call) {
  if (call.schema.name() == "aten::_grouped_mm") {
    return {call.self(), call.tensor("mat2"), {}, call.tensor("offs")};
  }
  const Tensor x = call.tensor("x"), groups = call.tensor("group_list");
  if (call["weights"].isNone()) return {x, call.tensor("weight"), {}, groups, call.integer("kind")};
  const auto biases = call["biases"].toListRef();
  return {x, call["weights"].toListRef().front().toTensor(),
          biases.empty() ? Tensor() : biases.front().toTensor(), groups, call.integer("kind")};
}

// The vendor writes whole rows, and PyTorch would pad those that are not a multiple of 16 bytes.
bool is_as_pytorch_allows(const Call& call) {
  const Tensor self = call.self(), other = call.tensor("mat2"), ends = call.tensor("offs");
  return !call.tensor("bias").defined() && ends.scalar_type() == at::kInt &&
         call["out_dtype"].toOptional<Dtype>().value_or(self.scalar_type()) == self.scalar_type() &&
         other.size(-1) * other.itemsize() % 16 == 0;
}

Tensor checked_rows(const Call& call) {
  const Tensor indices = call.tensor("sorted_indices");
  return checked_indices(call, indices, 0, indices.numel()).to(at::kInt);
}

}  // namespace

bool can_multiply_groups(const Call& call) {
  if (!are_on_device_with_data(call)) return false;
  if (const c10::IValue& weights = call["weights"]; weights.isList()) {
    const bool is_stack =
        weights.toListRef().size() == 1 && weights.toListRef()[0].toTensor().dim() == 3;
    if (!is_stack || call["biases"].toListRef().size() > 1) return false;
  }
  return grouped_product(call).fits() && (call["mat2"].isNone() || is_as_pytorch_allows(call));
}

Results multiply_groups(const Call& call) {
  return {grouped_product(call).run(call)};
}

bool can_permute_tokens(const Call& call) {
  const Tensor tokens = call.tensor("tokens"), indices = call.tensor("indices");
  return are_on_device_with_data(call) && !call.flag("padded_mode") && tokens.dim() == 2 &&
         (indices.dim() == 1 || (indices.dim() == 2 && indices.size(1) <= kMostChoices)) &&
         indices.size(0) == tokens.size(0) && has(kIndices, indices.scalar_type()) &&
         indices.numel() <= kMostRoutes &&
         call["num_out_tokens"].toOptional<int64_t>().value_or(0) >= 0;
}

Results permute_tokens(const Call& call) {
  const Tensor tokens = call.tensor("tokens"), indices = call.tensor("indices");
  const int64_t routes = indices.numel();
  const int64_t asked = call["num_out_tokens"].toOptional<int64_t>().value_or(0);
  const Tensor out = fresh(tokens, {asked == 0 ? routes : std::min(asked, routes), tokens.size(1)});
  const Tensor rows = fresh(tokens, {routes}, at::kInt);
  MoeTokenPermute(tokens, indices, out.size(0), /*padded=*/false, out, rows);
  return {out, rows};
}

// The vendor's kernels know nothing of rows that were dropped.
bool can_unpermute_tokens(const Call& call) {
  const Tensor rows = call.tensor("permuted_tokens"), indices = call.tensor("sorted_indices");
  const Tensor probs = call.tensor("probs"), grad = call.tensor("grad_unpermuted_tokens");
  if (!are_on_device_with_data(call) || call.flag("padded_mode") || rows.dim() != 2 ||
      indices.sizes() != Ints(rows.size(0)) || !has(kIndices, indices.scalar_type())) {
    return false;
  }
  if (probs.defined() && !(probs.dim() == 2 && probs.numel() == rows.size(0) &&
                           probs.size(1) <= kMostChoices && has(kFloats, probs.scalar_type()))) {
    return false;
  }
  const at::DimVector sizes{(probs.defined() ? probs : rows).size(0), rows.size(1)};
  return (call["restore_shape"].isNone() || call["restore_shape"].toDimVector() == sizes) &&
         (!grad.defined() || (grad.sizes() == sizes && grad.dtype() == rows.dtype()));
}

Results unpermute_tokens(const Call& call) {
  const Tensor rows = call.tensor("permuted_tokens"), probs = call.tensor("probs");
  const Tensor out = fresh(rows, {(probs.defined() ? probs : rows).size(0), rows.size(1)});
  MoeTokenUnpermute(rows, checked_rows(call), probs, /*padded=*/false, std::nullopt, out);
  return {out};
}

Results unpermute_tokens_backward(const Call& call) {
  const Tensor rows = call.tensor("permuted_tokens"), probs = call.tensor("probs");
  const Tensor drows = fresh(rows), dprobs = probs.defined() ? fresh(probs) : fresh(rows, {0});
  MoeTokenUnpermuteGrad(rows, call.tensor("grad_unpermuted_tokens"), checked_rows(call), probs,
                        /*padded=*/false, std::nullopt, drows, dprobs);
  return {drows, dprobs};
}

}  // namespace npu::ops::aclnn
