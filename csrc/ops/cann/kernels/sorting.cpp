// Sorting and searching.
#include <ATen/ScalarOps.h>
#include <ATen/ops/atleast_1d.h>
#include <ATen/ops/result_type.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/topk_meta_dispatch.h>

#include "ops/cann/kernels/kernels.h"

namespace npu::ops::aclnn {
namespace {

// The vendor's kernels take neither bool nor a tensor without dimensions.
Tensor sortable(const Tensor& tensor) {
  return at::atleast_1d(tensor.scalar_type() == at::kBool ? tensor.view(at::kByte) : tensor);
}

Tensor positions_in(const Tensor& sorted, const Tensor& values, bool as_int32, bool right) {
  Dtype common = at::result_type(sorted, values);
  if (values.is_cpu() && !holds(common, values.item())) common = at::kLong;
  const Dtype type = common == at::kBFloat16 ? at::kFloat : common;
  const Tensor sought = values.is_cpu() ? fresh(sorted, {}, common).fill_(values) : values;
  const Tensor out = fresh(sorted, values.sizes(), as_int32 ? at::kInt : at::kLong);
  if (sorted.size(-1) == 0) return out.zero_();
  const auto prepared = [&](In each) { return at::atleast_1d(each.to(common).to(type)); };
  SearchSorted(prepared(sorted), prepared(sought), as_int32, right, /*sorter=*/Tensor(),
               at::atleast_1d(out));
  return out;
}

const Tensor& as_positions(const Call& call, const Tensor& indices) {
  return remember_values(indices, {0, at::atleast_1d(call.self()).size(dim_of(call)) - 1});
}

Tensor as_tensor(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : at::native::wrapped_scalar_tensor(value.toScalar());
}

}  // namespace

Results sort(const Call& call) {
  const Tensor self = call.self(), values = fresh(self);
  const Tensor indices = fresh(self, self.sizes(), at::kLong);
  // The vendor refuses that in bf16.
  if (sortable(self).size(dim_of(call)) == 1) return {values.copy_(self), indices.zero_()};
  Sort(sortable(self), call.flag("stable"), dim_of(call), call.flag("descending"), sortable(values),
       at::atleast_1d(indices));
  return {values, as_positions(call, indices)};
}

Results topk(const Call& call) {
  const Tensor self = call.self();
  const Tensor values =
      fresh_as(std::get<0>(at::meta::topk(self, call.integer("k"), dim_of(call))), self);
  const Tensor indices = fresh(self, values.sizes(), at::kLong);
  // The vendor's manual allows no other order.
  Topk(at::atleast_1d(self), self.dim() == 0 ? 1 : call.integer("k"), dim_of(call),
       call.flag("largest"),
       /*sorted=*/true, at::atleast_1d(values), at::atleast_1d(indices));
  return {values, as_positions(call, indices)};
}

bool can_search(const Call& call) {
  const Tensor sorted = call.tensor("sorted_sequence"), values = as_tensor(call["self"]);
  const Tensor sorter = call.tensor("sorter");
  const auto side = call["side"].toOptional<std::string_view>();
  const auto rows_of = [](In each) { return each.sizes().slice(0, each.dim() - 1); };
  return sorted.dim() > 0 && values.scalar_type() != at::kBool &&
         (sorted.dim() == 1 ||
          (values.dim() == sorted.dim() && rows_of(values) == rows_of(sorted))) &&
         (!side || side == "right" || (side == "left" && !call.flag("right"))) &&
         (!sorter.defined() ||
          (sorter.sizes() == sorted.sizes() && sorter.scalar_type() == at::kLong));
}

Results searchsorted(const Call& call) {
  const Tensor given = call.tensor("sorted_sequence"), sorter = call.tensor("sorter");
  // Gathering checks the sorter's indices, which the vendor's kernel would not.
  const Tensor sorted = sorter.defined() ? given.gather(-1, sorter) : given;
  const bool right = call.flag("right") || call["side"].toOptional<std::string_view>() == "right";
  return {positions_in(sorted, as_tensor(call["self"]), call.flag("out_int32"), right)};
}

Results bucketize(const Call& call) {
  return {positions_in(call.tensor("boundaries"), as_tensor(call["self"]), call.flag("out_int32"),
                       call.flag("right"))};
}

// The vendor has no kernel for two tensors.
Results isin(const Call& call) {
  constexpr int64_t kMostCompared = 16;
  const Tensor elements = call.tensor("elements"), tests = call.tensor("test_elements");
  const Dtype type = at::result_type(elements, tests);
  const Tensor sought = elements.to(type).reshape(-1), known = tests.to(type).reshape(-1);
  Tensor found;
  if (known.numel() <= kMostCompared || type == at::kDouble) {
    found = fresh(sought, sought.sizes(), at::kBool).zero_();
    for (const Tensor& some : known.split(kMostCompared))
      found |= sought.unsqueeze(1).eq(some).any(1);
  } else {
    const Tensor sorted = std::get<0>(known.sort());
    const Tensor ordered =
        sorted.is_floating_point() ? sorted.nan_to_num(INFINITY, INFINITY, -INFINITY) : sorted;
    const Tensor places = at::searchsorted(ordered, sought).clamp_max_(sorted.numel() - 1);
    found = sorted.index_select(0, places).eq(sought);
  }
  return {(call.flag("invert") ? found.logical_not_() : found).view(elements.sizes())};
}

}  // namespace npu::ops::aclnn
