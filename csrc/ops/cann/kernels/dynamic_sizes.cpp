// Operators whose results have a size that depends on data. Each waits for the stream.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/atleast_1d.h>
#include <ATen/ops/searchsorted.h>
#include <ATen/ops/stack.h>

#include "core/runtime/errors.h"
#include "ops/cann/assertions.h"
#include "ops/cann/kernels/kernels.h"

namespace npu::ops::aclnn {
namespace {

// A result that is kept must not hold on to the memory of the largest that it might have been.
Tensor trimmed(const Tensor& result) {
  return result.storage().nbytes() > 2 * result.nbytes() + 4096 ? result.clone() : result;
}

// With one wait.
std::pair<int64_t, int64_t> read_both(const Tensor& first, const Tensor& second) {
  const Tensor both = at::stack({first.to(at::kLong), second.to(at::kLong)}).cpu();
  return {both[0].item<int64_t>(), both[1].item<int64_t>()};
}

}  // namespace

Tensor nonzero_positions(const Tensor& tensor) {
  const Tensor input = at::atleast_1d(tensor);
  const Tensor out = fresh(input, {input.numel(), input.dim()}, at::kLong);
  Nonzero(input, sized_by_kernel(out));
  return trimmed(tensor.dim() == 0 ? out.narrow(1, 0, 0) : out);
}

Results nonzero(const Call& call) {
  return {nonzero_positions(call.self())};
}

Results masked_select(const Call& call) {
  const Tensor values = call.self(), given_mask = call.tensor("mask");
  const auto [self, mask] = at::expand_outplace(values, given_mask);
  const Tensor out = fresh(*self, {self->numel()});
  MaskedSelect(at::atleast_1d(*self), at::atleast_1d(*mask), sized_by_kernel(out));
  return {trimmed(out)};
}

Results unique(const Call& call) {
  const Tensor self = call.self();
  const bool counts_them = call.flag("return_counts");
  const bool inverts = call.flag("return_inverse") || counts_them;
  // Adding 0 turns -0 into 0, which the vendor would tell apart.
  const Tensor flat = (self.is_floating_point() ? self + 0 : self).reshape(-1);
  const Tensor values = fresh(flat), inverse = fresh(flat, {inverts ? flat.numel() : 0}, at::kLong);
  const Tensor counts = fresh(flat, {counts_them ? flat.numel() : 0}, at::kLong);
  Unique2(flat, /*sorted=*/true, inverts, counts_them, sized_by_kernel(values), inverse,
          counts_them ? sized_by_kernel(counts) : Out(counts));
  return {trimmed(values),
          call.flag("return_inverse") ? inverse.view(self.sizes()) : fresh(inverse, {0}),
          trimmed(counts)};
}

Results unique_consecutive(const Call& call) {
  constexpr int64_t kNoDimension = 1000;
  const Tensor flat = call.self().reshape(-1), values = fresh(flat);
  const bool counts_them = call.flag("return_counts");
  const Tensor counts = fresh(flat, {counts_them ? flat.numel() : 0}, at::kLong);
  Tensor inverse = fresh(flat, {0}, at::kLong);
  UniqueConsecutive(flat, /*return_inverse=*/false, counts_them, kNoDimension,
                    sized_by_kernel(values), inverse,
                    counts_them ? sized_by_kernel(counts) : Out(counts));
  if (call.flag("return_inverse")) {  // Which the 950's kernel does not give.
    inverse = fresh(flat, flat.sizes(), at::kLong).zero_();
    inverse.slice(0, 1).copy_(flat.slice(0, 1).ne(flat.slice(0, 0, -1)).cumsum(0));
    inverse = inverse.view(call.self().sizes());
  }
  return {trimmed(values), inverse, trimmed(counts)};
}

Results bincount(const Call& call) {
  const Tensor self = call.self(), weights = call.tensor("weights");
  const auto [smallest, largest] = std::apply(read_both, at::aminmax(self));
  if (smallest < 0) {
    raise(ops_error(Code::kValue, "bincount only supports 1-d non-negative integral inputs."));
  }
  const Dtype type = !weights.defined()                    ? at::kLong
                     : weights.scalar_type() == at::kFloat ? at::kFloat
                                                           : at::kDouble;
  const Tensor out = fresh(self, {std::max(largest + 1, call.integer("minlength"))}, type);
  Bincount(self, converted(weights, type), call.integer("minlength"), out);
  return {out};
}

// With `output_size` it does not wait.
Results repeat_interleave(const Call& call) {
  constexpr int64_t kLargestOutput = 1 << 22;
  const Tensor repeats = call.tensor("repeats");
  auto size = call["output_size"].toOptional<int64_t>();
  if (size) {
    assert_none(repeats.lt(0) | repeats.sum().ne(*size),
                "aten::repeat_interleave needs repeats that are not negative, and that add up to "
                "output_size.");
  } else {
    const auto [smallest, total] = read_both(repeats.min(), repeats.sum());
    if (smallest < 0) raise(ops_error(Code::kValue, "repeats can not be negative."));
    if (total <= kLargestOutput) {
      const Tensor out = fresh(repeats, {total});
      RepeatInterleaveTensor(repeats, total, out);
      return {out};
    }
    size = total;
  }
  // Unlike the vendor's kernel, this stays inside its tensors whatever the repeats are.
  const Tensor places = at::arange(*size, repeats.options().dtype(at::kLong));
  return {at::searchsorted(repeats.cumsum(0), places, repeats.scalar_type() == at::kInt,
                           /*right=*/true)};
}

}  // namespace npu::ops::aclnn
