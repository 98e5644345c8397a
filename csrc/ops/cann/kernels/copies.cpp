// Operators that copy, set or read elements.
#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/view_as_real.h>

#include "core/memory/storage.h"
#include "core/runtime/errors.h"
#include "core/runtime/runtime_options.h"
#include "core/runtime/stream.h"
#include "ops/cann/assertions.h"
#include "ops/cann/fallback.h"
#include "ops/cann/kernels/kernels.h"
#include "ops/cann/model_step.h"
#include "ops/cann/overrides.h"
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

// Copies what is stored, and then negates what the two tensors read with different signs.
void copy_complex(const Tensor& destination, const Tensor& source) {
  const auto stored = [](In tensor) { return tensor.is_conj() ? tensor.conj() : tensor; };
  const Tensor parts = at::view_as_real(stored(destination));
  parts.copy_(at::view_as_real(stored(source)));
  if (destination.is_conj() != source.is_conj()) parts.select(-1, 1).neg_();
}

bool is_conjugating(const Tensor& destination, const Tensor& source) {
  const auto fits = [](In each) {
    return each.scalar_type() == at::kComplexFloat && each.dim() < kMostDimensions &&
           !each.is_neg();
  };
  return (destination.is_conj() || source.is_conj()) && fits(destination) && fits(source);
}

}  // namespace

bool can_copy(const Tensor& destination, const Tensor& source) {
  if (destination.numel() == 0 || has_same_bytes(destination, source) ||
      is_conjugating(destination, source))
    return true;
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
  if (destination.sizes() != source.sizes() || !destination.is_non_overlapping_and_dense() ||
      destination.is_alias_of(source)) {
    // For its checks of sizes and overlap.
    at::TensorIteratorConfig()
        .add_output(destination)
        .add_const_input(source)
        .resize_outputs(false)
        .check_all_same_dtype(false)
        .build();
  }
  if (destination.numel() == 0) return;
  with_torch_errors([&] {
    if (!can_copy(destination, source)) return copy_on_cpu(destination, source);
    if (has_same_bytes(destination, source)) return copy_bytes(destination, source);
    if (is_conjugating(destination, source)) return copy_complex(destination, source);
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
    const at::Scalar given =
        value.isTensor() ? value.toTensor().to(self.dtype()).item() : value.toScalar();
    const Tensor target = as_usual(once),
                 number = as_usual(stored_as(given, self.scalar_type(), self.numel()));
    // The vendor would fill uint8 on its slow AI CPU.
    const Dtype type = target.scalar_type() == at::kByte ? at::kChar : target.scalar_type();
    InplaceFillScalar(target.view(type), number.view(type).item());
  }
  return {self};
}

Results zero(const Call& call) {
  InplaceZero(as_usual(without_repeats(call.self())));
  return {call.self()};
}

bool can_fill_by_mask(const Call& call) {
  const Tensor self = call.self(), mask = call.tensor("mask");
  return mask.scalar_type() == at::kBool && is_on_device(call) && !mask.is_alias_of(self) &&
         at::is_expandable_to(mask.sizes(), self.sizes()) &&
         at::has_internal_overlap(self) != at::MemOverlap::Yes;
}

Results fill_by_mask(const Call& call) {
  const Tensor self = call.self(), value = stored_as(*call.number("value"), self.scalar_type());
  InplaceMaskedFillScalar(self, call.tensor("mask"), value.item());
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
  const bool is_direct = out.scalar_type() == at::kLong && out.dim() == 1;
  const Tensor steps = is_direct ? out : fresh(out, {size}, at::kLong);
  if (!out.is_floating_point()) {
    const int64_t first = start.toLong(), stride = step.toLong(),
                  last = first + (size - 1) * stride;
    Arange(first, last + stride, stride, steps);
    if (!is_direct) return {out.copy_(steps.view(out.sizes()))};
    return {remember_values(out, {std::min(first, last), std::max(first, last)})};
  }
  // Counting in integers leaves no doubt about the length, and adds up no rounding errors.
  Arange(at::Scalar(0), at::Scalar(size), at::Scalar(1), steps);
  const Tensor wide =
      steps.to(c10::promoteTypes(out.scalar_type(), size > 1 << 24 ? at::kDouble : at::kFloat));
  return {out.copy_(wide.mul_(step).add_(start).view(out.sizes()))};
}

Results read_number(const Call& call) {
  return {call.self().as_strided({}, {}).cpu().item()};
}

Results equal(const Call& call) {
  const Tensor self = call.self(), other = call.tensor("other");
  return {self.sizes() == other.sizes() && self.eq(other).all().item<bool>()};
}

Results assert_nonzero(const Call& call) {
  const c10::IValue& message = call["assert_msg"];
  assert_none(call.self().logical_not(),
              message.isNone() ? "Expected a value that is not zero." : message.toStringRef());
  return {};
}

}  // namespace npu::ops::aclnn
