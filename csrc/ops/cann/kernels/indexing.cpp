// Operators that take indices along one dimension, or a mask. Most of the vendor's kernels do not
// check their range.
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
  return mask.scalar_type() == at::kBool && at::is_expandable_to(mask.sizes(), self.sizes()) &&
         is_on_device(call) && call.tensor("source").dtype() == self.dtype();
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
