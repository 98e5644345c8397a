// Operators that take indices. Most of the vendor's kernels do not check their range.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/atleast_1d.h>
#include <ATen/ops/gather_meta_dispatch.h>
#include <ATen/ops/scatter_meta_dispatch.h>

#include "core/runtime/errors.h"
#include "ops/cann/assertions.h"
#include "ops/cann/kernels.h"

namespace npu::ops::aclnn {
namespace {

int64_t dim_of(const Call& call) {
  return at::maybe_wrap_dim(call.integer("dim"), call.self().dim());
}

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

// Advanced indexing in its plainest form: the leading dimensions, by indices of one size.
struct Selection {
  explicit Selection(const Call& call) {
    const Tensor self = call.self();
    const std::vector<Tensor> given = indices_of(call);
    at::DimVector order, rest, sizes;
    for (int64_t dim = 0; dim < self.dim(); ++dim) {
      const bool is_indexed = dim < std::ssize(given) && given[dim].defined();
      (is_indexed ? order : rest).push_back(dim);
      if (is_indexed) sizes = at::infer_size_dimvector(sizes, given[dim].sizes());
    }
    for (const int64_t dim : order) {
      const Tensor flat = given[dim].to(self.device(), at::kLong).expand(sizes).reshape(-1);
      indices.push_back(checked_indices(call, flat, -self.size(dim), self.size(dim)));
    }
    // PyTorch leaves the new dimensions in place if the indexed ones are adjacent.
    const bool are_adjacent = order.back() - order.front() + 1 == std::ssize(order);
    const int64_t place = are_adjacent ? order.front() : 0;
    for (int64_t i = 0; i < std::ssize(sizes); ++i) {
      front.push_back(i);
      shown_at.push_back(place + i);
    }
    flat_sizes.push_back(c10::multiply_integers(sizes));
    for (const int64_t dim : rest) {
      flat_sizes.push_back(self.size(dim));
      sizes.push_back(self.size(dim));
    }
    full_sizes = shown_sizes = sizes;
    const auto rest_of_shown = shown_sizes.begin() + front.size();
    std::rotate(shown_sizes.begin(), rest_of_shown, rest_of_shown + place);
    order.append(rest);
    source = self.permute(order);
  }

  Tensor source;
  std::vector<Tensor> indices;  // Of one dimension each.
  at::DimVector flat_sizes;     // Of what those select.
  at::DimVector full_sizes;     // The same with the indices' own dimensions.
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

Results triangle(const Call& call, bool is_upper) {
  const Tensor self = call.self();
  if (self.dim() < 2) {
    raise(ops_error(Code::kParam, call.schema.name(),
                    ": input tensor must have at least 2 dimensions."));
  }
  const auto options = self.options().dtype(at::kLong);
  const int64_t rows = self.size(-2), columns = self.size(-1);
  const int64_t diagonal = std::clamp(call.integer("diagonal"), -rows, columns);
  const Tensor edge = at::arange(diagonal, diagonal + rows, options).unsqueeze(1);
  const Tensor column = at::arange(columns, options);
  return {self.masked_fill(is_upper ? column.lt(edge) : column.gt(edge), 0)};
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
  const Tensor source = scatter_source(call), out = fresh(call.self());
  Scatter(call.self(), dim_of(call), index_along_dim(call), source, /*reduce=*/0, out);
  return {out};
}

Results scatter_add(const Call& call) {
  const Tensor source = scatter_source(call), out = fresh(call.self());
  ScatterAdd(call.self(), dim_of(call), index_along_dim(call), source, out);
  return {out};
}

// A mask as an index gives a result whose size depends on data.
bool can_index(const Call& call) {
  const Tensor self = call.self();
  const std::vector<Tensor> indices = indices_of(call);
  at::DimVector sizes;
  int64_t count = 0;
  for (const Tensor& each : indices) {
    if (!each.defined()) continue;
    if (!has(kIndices, each.scalar_type()) || !at::are_expandable(sizes, each.sizes()))
      return false;
    sizes = at::infer_size_dimvector(sizes, each.sizes());
    ++count;
  }
  return count > 0 && std::ssize(indices) <= self.dim() && self.numel() > 0 && !self.is_cpu() &&
         self.dim() - count + std::ssize(sizes) <= kMostDimensions;
}

Results index(const Call& call) {
  const Selection selection(call);
  const Tensor out = fresh(selection.source, selection.full_sizes);
  Index(selection.source, selection.indices, out.view(selection.flat_sizes));
  return {out.movedim(selection.front, selection.shown_at).contiguous()};
}

bool can_index_put(const Call& call) {
  return can_index(call) && call.tensor("values").dtype() == call.self().dtype();
}

Results index_put(const Call& call) {
  const Selection selection(call);
  const Tensor self = call.self();
  Tensor values = call.tensor("values");
  at::assert_no_overlap(self, values);
  if (values.is_cpu()) values = fresh(self, {}).fill_(values);
  values = values.expand(selection.shown_sizes).movedim(selection.shown_at, selection.front);
  if (values.numel() > 0) {
    IndexPutImpl(selection.source, selection.indices, values.reshape(selection.flat_sizes),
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

Results tril(const Call& call) {
  return triangle(call, /*is_upper=*/false);
}

Results triu(const Call& call) {
  return triangle(call, /*is_upper=*/true);
}

}  // namespace npu::ops::aclnn
