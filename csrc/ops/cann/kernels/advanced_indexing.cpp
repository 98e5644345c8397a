// Reading and writing `x[indices]`.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/atleast_1d.h>

#include "ops/cann/assertions.h"
#include "ops/cann/kernels/kernels.h"

namespace npu::ops::aclnn {
namespace {

std::vector<Tensor> indices_of(const Call& call) {
  std::vector<Tensor> indices;
  for (const c10::IValue& each : call["indices"].toListRef()) {
    indices.push_back(each.isNone() ? Tensor() : each.toTensor());
  }
  return indices;
}

bool is_mask(const Tensor& index) {
  return index.defined() && index.scalar_type() == at::kBool;
}

// An index for each leading dimension of `self`, undefined where it is taken whole. Those that are
// defined are int64, on the device and in range.
std::vector<Tensor> integer_indices(const Call& call) {
  const Tensor self = call.self();
  std::vector<Tensor> found;
  for (const Tensor& index : indices_of(call)) {
    const int64_t dim = std::ssize(found);
    if (is_mask(index)) {
      for (const Tensor& each : nonzero_positions(index.to(self.device())).unbind(1)) {
        found.push_back(each);
      }
    } else if (index.defined()) {
      const int64_t size = self.size(dim);
      found.push_back(checked_indices(call, index.to(self.device(), at::kLong), -size, size));
    } else {
      found.emplace_back();
    }
  }
  return found;
}

// Advanced indexing in its plainest form: the leading dimensions, by indices of one size.
struct Selection {
  explicit Selection(const Call& call) {
    const Tensor self = call.self();
    const std::vector<Tensor> given = integer_indices(call);
    at::DimVector order, rest, sizes;
    for (int64_t dim = 0; dim < self.dim(); ++dim) {
      const bool is_indexed = dim < std::ssize(given) && given[dim].defined();
      (is_indexed ? order : rest).push_back(dim);
      if (!is_indexed) continue;
      TORCH_CHECK_INDEX(at::are_expandable(sizes, given[dim].sizes()), "shape mismatch: indexing ",
                        "tensors could not be broadcast together with shapes ", Ints(sizes), ", ",
                        given[dim].sizes());
      sizes = at::infer_size_dimvector(sizes, given[dim].sizes());
    }
    for (const int64_t dim : order) indices.push_back(at::atleast_1d(given[dim].expand(sizes)));
    // PyTorch leaves the new dimensions in place if the indexed ones are adjacent.
    const bool are_adjacent = order.back() - order.front() + 1 == std::ssize(order);
    const int64_t place = are_adjacent ? order.front() : 0;
    for (int64_t i = 0; i < std::ssize(sizes); ++i) {
      front.push_back(i);
      shown_at.push_back(place + i);
    }
    vendor_sizes = indices.front().sizes();
    for (const int64_t dim : rest) {
      vendor_sizes.push_back(self.size(dim));
      sizes.push_back(self.size(dim));
    }
    full_sizes = shown_sizes = sizes;
    const auto rest_of_shown = shown_sizes.begin() + front.size();
    std::rotate(shown_sizes.begin(), rest_of_shown, rest_of_shown + place);
    order.append(rest);
    source = self.permute(order);
  }

  Tensor source;
  std::vector<Tensor> indices;  // Of at least one dimension.
  at::DimVector vendor_sizes;   // Of what those select.
  at::DimVector full_sizes;     // The same with the given indices' own dimensions.
  at::DimVector front;          // Those dimensions,
  at::DimVector shown_at;       // and where PyTorch has them.
  at::DimVector shown_sizes;
};

}  // namespace

bool can_index(const Call& call) {
  const Tensor self = call.self();
  int64_t dim = 0, indexed = 0, rank = 0;
  for (const Tensor& each : indices_of(call)) {
    const int64_t spanned = is_mask(each) ? each.dim() : 1;
    if (spanned == 0 || dim + spanned > self.dim()) return false;
    if (each.defined()) {
      const bool fits = is_mask(each) ? each.sizes() == self.sizes().slice(dim, spanned)
                                      : has(kIndices, each.scalar_type()) && self.size(dim) > 0;
      if (!fits) return false;
      indexed += spanned;
      rank = std::max(rank, is_mask(each) ? 1 : each.dim());
    }
    dim += spanned;
  }
  return indexed > 0 && !self.is_cpu() && self.dim() - indexed + rank <= kMostDimensions;
}

Results index(const Call& call) {
  const Selection selection(call);
  const Tensor out = fresh(selection.source, selection.full_sizes);
  Index(selection.source, selection.indices, out.view(selection.vendor_sizes));
  return {out.movedim(selection.front, selection.shown_at).contiguous()};
}

bool can_index_put(const Call& call) {
  return can_index(call) && call.tensor("values").dtype() == call.self().dtype();
}

Results index_put(const Call& call) {
  const Tensor self = call.self();
  Tensor values = call.tensor("values");
  // `x[mask] = number` need not wait to learn how many elements that is.
  if (const std::vector<Tensor> given = indices_of(call);
      given.size() == 1 && is_mask(given[0]) && values.dim() == 0 && !call.flag("accumulate")) {
    Tensor mask = given[0].to(self.device());
    if (mask.is_alias_of(self)) mask = mask.clone();
    while (mask.dim() < self.dim()) mask = mask.unsqueeze(-1);
    return {values.is_cpu()
                ? self.masked_fill_(mask, values.item())
                : self.masked_fill_(mask, values.is_alias_of(self) ? values.clone() : values)};
  }
  at::assert_no_overlap(self, values);
  const Selection selection(call);
  if (values.is_cpu()) values = fresh(self, {}).fill_(values);
  values = values.expand(selection.shown_sizes).movedim(selection.shown_at, selection.front);
  if (values.numel() > 0) {
    IndexPutImpl(selection.source, selection.indices, values.reshape(selection.vendor_sizes),
                 call.flag("accumulate"), /*unsafe=*/false);
  }
  return {self};
}

}  // namespace npu::ops::aclnn
