// Operators that move or set elements.
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/cat_meta_dispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/promote_types.h>
#include <ATen/ops/view_as_real.h>

#include "core/memory/storage.h"
#include "core/runtime/errors.h"
#include "core/runtime/runtime_options.h"
#include "core/runtime/stream.h"
#include "ops/cann/fallback.h"
#include "ops/cann/kernels.h"
#include "ops/cann/model_step.h"
#include "ops/registration.h"

namespace npu::ops::aclnn {
namespace {

// The same bits under a dtype that the vendor can copy and fill.
Tensor as_usual(const Tensor& tensor) {
  if (has(kUsual, tensor.scalar_type())) return tensor;
  const size_t size = tensor.itemsize();
  if (size > 8) return at::view_as_real(tensor);
  return tensor.view(size == 1   ? at::kChar
                     : size == 2 ? at::kShort
                     : size == 4 ? at::kInt
                                 : at::kLong);
}

void copy_bytes(const Tensor& destination, const Tensor& source) {
  if (destination.const_data_ptr() == source.const_data_ptr()) return;
  const c10::Stream stream = current_stream(destination.device().index());
  check_fault(stream.device_index());
  void* to = destination.mutable_data_ptr();
  enqueue_on(stream, [&](driver::Stream& target) {
    target.copy(to, source.const_data_ptr(), source.nbytes(), driver::CopyKind::kDeviceToDevice);
  });
  check_fault(stream.device_index());
  if (runtime_options().launch_blocking) synchronize(stream);
}

}  // namespace

bool can_copy(const Tensor& destination, const Tensor& source) {
  if (destination.numel() == 0 || has_same_bytes(destination, source)) return true;
  const auto fits = [&](const Tensor& each) {
    return each.dim() + (each.itemsize() > 8) <= kMostDimensions && !each.is_conj() &&
           !each.is_neg() &&
           (destination.dtype() == source.dtype() || has(kConvertible, each.scalar_type()));
  };
  return fits(destination) && fits(source);
}

void copy(const Tensor& destination, const Tensor& source) {
  const c10::impl::ExcludeDispatchKeyGuard below_autograd(
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  check_has_memory(*destination.unsafeGetTensorImpl());
  check_has_memory(*source.unsafeGetTensorImpl());
  // For its checks of sizes and overlap.
  at::TensorIteratorConfig()
      .add_output(destination)
      .add_const_input(source)
      .resize_outputs(false)
      .check_all_same_dtype(false)
      .build();
  if (destination.numel() == 0) return;
  with_torch_errors([&] {
    if (!can_copy(destination, source)) return copy_on_cpu(destination, source);
    if (has_same_bytes(destination, source)) return copy_bytes(destination, source);
    if (destination.dtype() != source.dtype()) return InplaceCopy(destination, source);
    InplaceCopy(as_usual(destination), as_usual(source));
  });
}

Results fill(const Call& call) {
  const Tensor self = call.self();
  const c10::IValue& value = call["value"];
  if (value.isTensor() && value.toTensor().dim() != 0) {
    raise(ops_error(Code::kParam, "fill_ only supports 0-dimension value tensor but got tensor ",
                    "with ", value.toTensor().dim(), " dimensions."));
  }
  // An expanded tensor may be filled, but the vendor must see each element once.
  const Tensor once = without_repeats(self);
  if (value.isTensor() && !value.toTensor().is_cpu()) {
    const Tensor& source = value.toTensor();
    once.copy_(source.is_alias_of(self) ? source.clone() : source);
  } else {
    const at::Scalar given = value.isTensor() ? value.toTensor().item()
                             : value.isNone() ? at::Scalar(0)
                                              : value.toScalar();
    // The CPU rounds the number and, given more than one element, refuses one that overflows.
    const Tensor rounded = at::empty({2}, self.dtype()).fill_(given)[0];
    InplaceFillScalar(as_usual(once), as_usual(rounded).item());
  }
  return {self};
}

Results arange(const Call& call) {
  const Tensor out = call.target();
  const at::Scalar start = *call.number("start"), end = *call.number("end"),
                   step = *call.number("step");
  const int64_t size = out.scalar_type() == at::kLong
                           ? at::native::compute_arange_size<int64_t>(start, end, step)
                           : at::native::compute_arange_size<double>(start, end, step);
  if (out.numel() != size) at::native::resize_output(out, {size});
  if (size == 0) return {out};
  const Tensor steps = fresh(out, {size}, at::kLong);
  if (!out.is_floating_point()) {
    const int64_t first = start.toLong(), stride = step.toLong();
    Arange(at::Scalar(first), at::Scalar(first + size * stride), at::Scalar(stride), steps);
    return {out.copy_(steps.view(out.sizes()))};
  }
  // Counting in integers leaves no doubt about the length, and adds up no rounding errors.
  Arange(at::Scalar(0), at::Scalar(size), at::Scalar(1), steps);
  const Tensor wide = steps.to(at::promote_types(out.scalar_type(), at::kFloat));
  return {out.copy_(wide.mul_(step).add_(start).view(out.sizes()))};
}

bool can_cat(const Call& call) {
  return call.all_inputs([](const Tensor& each) { return !each.is_cpu(); });
}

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

Results read_number(const Call& call) {
  return {call.self().as_strided({}, {}).cpu().item()};
}

Results equal(const Call& call) {
  const Tensor self = call.self(), other = call.tensor("other");
  return {self.sizes() == other.sizes() && self.eq(other).all().item<bool>()};
}

}  // namespace npu::ops::aclnn
