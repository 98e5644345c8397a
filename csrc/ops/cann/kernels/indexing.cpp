// Operators that take indices. Most of the vendor's kernels do not check their range.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/atleast_1d.h>
#include <ATen/ops/gather_meta_dispatch.h>
#include <ATen/ops/scatter_meta_dispatch.h>
#include <ATen/ops/where.h>

#include "core/runtime/errors.h"
#include "ops/cann/assertions.h"
#include "ops/cann/kernels/kernels.h"

namespace npu::ops::aclnn {
namespace {

Tensor index_along_dim(const Call& call) {
  return checked_indices(call, call.tensor("index"), 0, call.self().size(dim_of(call)));
}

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

// The vendor wants a source of the index's size.
Tensor scatter_source(const Call& call) {
  const Tensor self = call.self(), index = call.tensor("index"), source = call.tensor("src");
  if (!source.defined()) {
    at::meta::scatter(self, call.integer("dim"), index, *call.number("value"));
    return fresh(self, index.sizes()).fill_(*call.number("value"));
  }
  at::meta::scatter(self, call.integer("dim"), index, source);
  return source.as_strided(index.sizes(), source.strides());
}

// The vendor does not say what becomes of an output that shares memory with another input.
void check_written_apart(const Call& call) {
  if (!call.is_in_place()) return;
  const Tensor self = call.self();
  at::assert_no_internal_overlap(self);
  for (const char* name : {"index", "src", "source", "mask"}) {
    if (const Tensor other = call.tensor(name); other.defined()) at::assert_no_overlap(self, other);
  }
}

}  // namespace

bool can_select(const Call& call) {
  const Tensor self = call.self(), index = call.tensor("index");
  return self.dim() > 0 && (self.numel() > 0 || index.numel() == 0) && !index.is_cpu() &&
         has(kIndices, index.scalar_type());
}

Results index_select(const Call& call) {
  const Tensor self = call.self(), index = call.tensor("index");
  TORCH_CHECK_INDEX(index.dim() <= 1, "index_select(): Index is supposed to be a vector");
  at::DimVector sizes(self.sizes());
  sizes[dim_of(call)] = index.numel();
  const Tensor out = fresh(self, sizes);
  IndexSelect(self, dim_of(call), index_along_dim(call).reshape(index.numel()), out);
  return {out};
}

Results gather(const Call& call) {
  const Tensor self = call.self(), index = call.tensor("index");
  const Tensor out = fresh_as(at::meta::gather(self, call.integer("dim"), index), self);
  Gather(self, dim_of(call), at::atleast_1d(index_along_dim(call)), at::atleast_1d(out));
  return {out};
}

bool can_scatter(const Call& call) {
  const int64_t rank = call.self().dim();
  return can_select(call) && has_data(call) &&
         call.all_inputs([&](const Tensor& each) { return each.dim() == rank; });
}

Results scatter(const Call& call) {
  check_written_apart(call);
  const Tensor source = scatter_source(call), out = self_or_fresh(call);
  Scatter(call.self(), dim_of(call), index_along_dim(call), source, /*reduce=*/0, out);
  return {out};
}

Results scatter_add(const Call& call) {
  check_written_apart(call);
  const Tensor source = scatter_source(call), out = self_or_fresh(call);
  ScatterAdd(call.self(), dim_of(call), index_along_dim(call), source, out);
  return {out};
}

// Only sums, which the vendor's general kernel is limited to as well.
Results scatter_reduce(const Call& call) {
  check_written_apart(call);
  const Tensor self = call.self(), source = scatter_source(call), index = index_along_dim(call);
  const int64_t dim = dim_of(call);
  const bool includes_self = call.flag("include_self");
  const auto each_as = [&](In like, int number) {
    return fresh(like, index.sizes()).fill_(number);
  };
  const Tensor total = includes_self ? self : fresh(self), out = fresh(self);
  if (!includes_self) Scatter(self, dim, index, each_as(self, 0), /*reduce=*/0, total);
  ScatterAdd(total, dim, index, source, out);
  if (call["reduce"].toStringView() == "sum") return {out};
  const Tensor counts = fresh(self, self.sizes(), at::kFloat).fill_(int{includes_self});
  ScatterAdd(counts, dim, index, each_as(counts, 1), counts);
  return {out.div_(counts.clamp_min_(1))};
}

bool can_index_rows(const Call& call) {
  const Tensor self = call.self(), index = call.tensor("index"), source = call.tensor("source");
  const int64_t dim = call.integer("dim");
  if (!can_select(call) || index.dim() > 1 || dim < -self.dim() || dim >= self.dim()) return false;
  at::DimVector sizes(self.sizes());
  sizes[dim_of(call)] = index.numel();
  return !source.defined() || (source.sizes() == sizes && source.dtype() == self.dtype());
}

Results index_add(const Call& call) {
  const Tensor self = call.self(), source = call.tensor("source");
  const at::Scalar alpha = *call.number("alpha");
  check_written_apart(call);
  if (source.numel() == 0) return {self_or_clone(call)};
  const Tensor out = self_or_fresh(call);
  // The vendor would round a factor to the tensors' dtype.
  const Tensor scaled = alpha.toDouble() == 1 ? source : (source * alpha).to(self.dtype());
  IndexAdd(self, dim_of(call), index_along_dim(call).reshape(-1), scaled, 1, out);
  return {out};
}

Results index_copy(const Call& call) {
  const Tensor source = call.tensor("source");
  check_written_apart(call);
  const Tensor out = self_or_clone(call);
  if (source.numel() > 0) {
    InplaceIndexCopy(out, dim_of(call), index_along_dim(call).reshape(-1), source);
  }
  return {out};
}

Results index_fill(const Call& call) {
  check_written_apart(call);
  const Tensor self = call.self();
  if (self.numel() == 0 || call.tensor("index").numel() == 0) return {self};
  const int64_t dim = dim_of(call), size = self.size(dim);
  const Tensor given = checked_indices(call, call.tensor("index").reshape(-1), -size, size);
  const Tensor index = at::where(given.lt(0), given + size, given);
  const c10::IValue& value = call["value"];
  if (value.isTensor()) {
    at::DimVector sizes(self.sizes());
    sizes[dim] = index.numel();
    InplaceIndexCopy(self, dim, index, fresh(self, sizes).fill_(value.toTensor()));
  } else {
    InplaceIndexFill(self, dim, index, stored_as(value.toScalar(), self.scalar_type()).item());
  }
  return {self};
}

bool can_scatter_by_mask(const Call& call) {
  const Tensor self = call.self(), mask = call.tensor("mask");
  return is_mask(mask) && at::is_expandable_to(mask.sizes(), self.sizes()) && is_on_device(call) &&
         call.tensor("source").dtype() == self.dtype();
}

Results masked_scatter(const Call& call) {
  check_written_apart(call);
  const Tensor self = call.self(), source = call.tensor("source");
  const Tensor mask = call.tensor("mask").expand(self.sizes());
  const Tensor is_short = mask.sum().gt(source.numel());
  assert_none(is_short, "aten::masked_scatter_ was given fewer elements than its mask selects.");
  if (source.numel() > 0) {
    InplaceMaskedScatter(at::atleast_1d(self), at::atleast_1d(mask & is_short.logical_not()),
                         source.reshape(-1));
  }
  return {self};
}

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

bool can_embed(const Call& call) {
  const Tensor grad = call.tensor("grad_output"), indices = call.tensor("indices");
  return has(kIndices, indices.scalar_type()) && !indices.is_cpu() && grad.dim() > 0 &&
         grad.numel() == indices.numel() * grad.size(-1);
}

Results embedding_backward(const Call& call) {
  const Tensor grad = call.tensor("grad_output"), indices = call.tensor("indices");
  const int64_t rows = call.integer("num_weights"), width = grad.size(-1);
  const Tensor out = fresh(grad, {rows, width});
  if (grad.numel() == 0) return {out.zero_()};
  EmbeddingDenseBackward(grad.reshape({-1, width}),
                         checked_indices(call, indices.reshape(-1), 0, rows), rows,
                         call.integer("padding_idx"), call.flag("scale_grad_by_freq"), out);
  return {out};
}

}  // namespace npu::ops::aclnn
