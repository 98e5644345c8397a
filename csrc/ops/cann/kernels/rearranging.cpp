// Operators that join, split or reorder tensors.
#include <ATen/MemoryOverlap.h>
#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/cat_meta_dispatch.h>

#include <numeric>

#include "ops/cann/kernels/kernels.h"
#include "ops/cann/kernels/lists.h"

namespace npu::ops::aclnn {

Results cat(const Call& call) {
  const std::vector<Tensor> given = call["tensors"].toTensorVector();
  const Tensor meta = at::meta::cat(given, call.integer("dim"));
  Tensor out = call.target();
  if (out.defined()) {
    check_cast(meta.scalar_type(), out);
    at::native::resize_output(out, meta.sizes());
    at::assert_no_internal_overlap(out);
    for (const Tensor& part : given) at::assert_no_overlap(out, part);
  } else {
    out = fresh_as(meta, given.front());
  }
  std::vector<Tensor> parts;
  for (const Tensor& part : given) {
    if (part.numel() > 0) parts.push_back(part.to(out.scalar_type()));
  }
  if (!parts.empty()) Cat(parts, at::maybe_wrap_dim(call.integer("dim"), out.dim()), out);
  return {out};
}

bool can_chunk_cat(const Call& call) {
  const Tensor out = call.target();
  const bool fits_out = !out.defined() || (has(kFloats, out.scalar_type()) &&
                                           out.itemsize() >= call.first().itemsize());
  return call.integer("dim") == 0 && call.integer("num_chunks") > 0 && fits_out &&
         has_data_of_one_dtype(call) && call.all_inputs([](In each) { return each.dim() > 0; });
}

Results chunk_cat(const Call& call) {
  const std::vector<Tensor> parts = call["tensors"].toTensorVector();
  const int64_t chunks = call.integer("num_chunks");
  int64_t width = 0;
  for (const Tensor& each : parts) {
    width += (each.size(0) + chunks - 1) / chunks * (each.numel() / each.size(0));
  }
  ChunkCat.require();
  const Tensor out = call.target().defined() ? call.target() : fresh(parts.front(), {0});
  at::native::resize_output(out, {chunks, width});
  ChunkCat(parts, 0, chunks, out);
  return {out};
}

bool can_split(const Call& call) {
  const Tensor self = call.self();
  const int64_t dim = call.integer("dim");
  if (dim < -self.dim() || dim >= self.dim()) return false;
  const at::DimVector lengths = call["split_sizes"].toDimVector();
  at::DimVector sizes(self.sizes());
  return c10::sum_integers(lengths) == self.size(dim) &&
         std::ranges::equal(call["out"].toTensorVector(), lengths, [&](In out, int64_t length) {
           sizes[dim_of(call)] = length;
           return out.sizes() == sizes && out.dtype() == self.dtype() &&
                  out.device() == self.device();
         });
}

Results split(const Call& call) {
  constexpr size_t kMostOutputs = 32;  // With more, some dtypes are refused.
  const int64_t dim = dim_of(call);
  int64_t start = 0;
  for_each_piece({call["out"].toTensorVector()}, kMostOutputs, [&](const Piece& piece) {
    at::DimVector lengths;
    for (const Tensor& each : piece.out) lengths.push_back(each.size(dim));
    const int64_t length = c10::sum_integers(lengths);
    SplitWithSize(call.self().narrow(dim, start, length), lengths, dim, piece.out);
    start += length;
  });
  count_writes(call["out"].toTensorVector());
  return {};
}

Results flip(const Call& call) {
  const Tensor self = call.self();
  const auto chosen = at::dim_list_to_bitset(call["dims"].toDimVector(), self.dim());
  at::DimVector dims;
  for (int64_t dim = 0; dim < self.dim(); ++dim) {
    if (chosen[dim]) dims.push_back(dim);
  }
  if (dims.empty()) return {self.clone()};
  const Tensor out = fresh(self);
  Flip(self, dims, out);
  return {out};
}

Results roll(const Call& call) {
  const at::DimVector shifts = call["shifts"].toDimVector(), dims = call["dims"].toDimVector();
  const Tensor self = dims.empty() ? call.self().reshape(-1) : call.self(), out = fresh(self);
  // One shift for each dimension, since a dimension may be named twice.
  at::DimVector totals(self.dim(), 0), all(self.dim());
  std::iota(all.begin(), all.end(), 0);
  for (size_t i = 0; i < shifts.size(); ++i) {
    const int64_t dim = dims.empty() ? 0 : at::maybe_wrap_dim(dims[i], self.dim());
    totals[dim] = (totals[dim] + shifts[i] % self.size(dim)) % self.size(dim);
  }
  Roll(self, totals, all, out);
  return {out.view(call.self().sizes())};
}

}  // namespace npu::ops::aclnn
