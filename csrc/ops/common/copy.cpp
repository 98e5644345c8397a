// Copies to, from and between devices. Only plain bytes cross; layouts and dtypes are converted
// on one side.
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "core/graph/capture.h"
#include "core/memory/allocator.h"
#include "core/memory/pinned_memory.h"
#include "core/memory/safety.h"
#include "core/memory/storage.h"
#include "core/runtime/runtime_options.h"
#include "ops/common/known_values.h"
#include "ops/registration.h"
#include "profiler/trace.h"

namespace npu::ops {
namespace {

using at::Tensor;
using driver::CopyKind;

DeviceCopy copy_on_device = nullptr;

void check_copy(c10::Stream stream, const Tensor& destination, const Tensor& source) {
  if (!sanitizer::checks_this_thread()) return;
  std::vector<sanitizer::Operand> operands;
  sanitizer::add_operand(operands, source, /*is_written=*/false, "its source");
  sanitizer::add_operand(operands, destination, /*is_written=*/true, "its destination");
  check_races({"aten::copy_", stream, current_call_stack()}, operands);
}

void copy_between_devices(const Tensor& destination, const Tensor& source) {
  const c10::Stream from = current_stream(source.device().index());
  const c10::Stream to = current_stream(destination.device().index());
  for (const c10::Stream stream : {from, to}) {
    if (const auto capture = capture_of(stream)) {
      capture->refuse("Copying between devices", "A graph uses one device.");
    }
  }
  check_fault(from.device_index());
  Event(from).block(to);
  check_copy(to, destination, source);
  {
    const trace::Scope traced(trace::Work::kCopy, "Memcpy PtoP", to, source.nbytes());
    driver_stream(to).copy(destination.mutable_data_ptr(), source.const_data_ptr(), source.nbytes(),
                           CopyKind::kDeviceToDevice);
  }
  Event(to).block(from);
  if (runtime_options().launch_blocking) synchronize(to);
}

void copy_with_host(const Tensor& destination, const Tensor& source, bool non_blocking) {
  const bool upload = source.is_cpu();
  const CopyKind kind = upload ? CopyKind::kHostToDevice : CopyKind::kDeviceToHost;
  const c10::Stream stream = current_stream((upload ? destination : source).device().index());
  const c10::Storage& host = (upload ? source : destination).storage();
  void* to = destination.mutable_data_ptr();
  if (sanitizer::is_on() && non_blocking && record_pinned_use(host, stream)) {
    sanitizer::note_pinned((upload ? source : destination).storage());
  }
  check_copy(stream, destination, source);
  if (const auto capture = capture_of(stream)) {
    if (!non_blocking || !record_pinned_use(host, stream)) {
      capture->refuse(upload ? "A blocking copy to the device" : "A blocking copy to the host",
                      "Do it outside the capture, or use pinned memory with non_blocking=True.");
    }
    capture->keep_pinned((upload ? source : destination).storage());
    if (upload) capture->will_write(destination);
    return enqueue_copy(stream, to, source.const_data_ptr(), source.nbytes(), kind);
  }
  if (!non_blocking) note_synchronization();
  const char* name = upload ? "Memcpy HtoD" : "Memcpy DtoH";
  if (non_blocking && !runtime_options().launch_blocking && record_pinned_use(host, stream)) {
    check_fault(stream.device_index());
    const trace::Scope traced(trace::Work::kCopy, name, stream, source.nbytes());
    driver_stream(stream).copy(to, source.const_data_ptr(), source.nbytes(), kind);
  } else {
    synchronize(stream, upload ? "a copy to the device" : "a copy to the host");
    const trace::Scope traced(trace::Work::kBlockingCopy, name, stream, source.nbytes());
    open_device(stream.device_index()).copy(to, source.const_data_ptr(), source.nbytes(), kind);
  }
}

bool is_plain(const Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && !tensor.is_conj() && !tensor.is_neg();
}

void copy_across(const Tensor& destination, const Tensor& source, bool non_blocking) {
  if (destination.device() == source.device()) {
    check_copy(current_stream(source.device().index()), destination, source);
    return copy_on_device(destination, source);
  }
  if (has_same_bytes(destination, source)) {
    if (destination.numel() == 0) return;
    check_has_memory(*destination.unsafeGetTensorImpl());
    check_has_memory(*source.unsafeGetTensorImpl());
    if (destination.is_cpu() || source.is_cpu()) {
      return copy_with_host(destination, source, non_blocking);
    }
    return copy_between_devices(destination, source);
  }
  if (non_blocking && source.is_cpu() && is_plain(source) && is_pinned(source.const_data_ptr())) {
    // The host must not read it: an earlier copy on the stream may still be filling it.
    const Tensor staged = at::empty_strided(source.sizes(), source.strides(),
                                            source.options().device(destination.device()));
    copy_across(staged, source, non_blocking);
    return void(destination.copy_(staged));
  }
  if (is_plain(destination)) {
    const Tensor staged = at::empty_strided(destination.sizes(), destination.strides(),
                                            destination.options().device(source.device()));
    copy_across(destination, staged.copy_(source), non_blocking);
  } else {
    const Tensor staged = at::empty(destination.sizes(), destination.options());
    copy_across(staged, source, /*non_blocking=*/false);
    destination.copy_(staged);
  }
}

Tensor copy_from(const Tensor& source, const Tensor& destination, bool non_blocking) {
  check_not_forked();
  if (allocator().has_unsafe_memory()) {
    refuse_unsafe(source, "a copy");
    mark_safe(destination);
  }
  prepare_for_writing(destination.storage());
  forget_values(destination);
  copy_across(destination, source, non_blocking);
  return destination;
}

}  // namespace

bool has_same_bytes(const Tensor& a, const Tensor& b) {
  return a.dtype() == b.dtype() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg() &&
         a.sizes() == b.sizes() &&
         ((a.is_contiguous() && b.is_contiguous()) ||
          (a.strides() == b.strides() && a.is_non_overlapping_and_dense()));
}

void register_copy(DeviceCopy device_copy) {
  copy_on_device = device_copy;
  open_library("aten").impl("_copy_from", TORCH_FN(copy_from));
  // Resolving these bits is itself a copy, so the copy must see them.
  for (auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    open_library("aten", key).impl("_copy_from", torch::CppFunction::makeFallthrough());
  }
}

}  // namespace npu::ops
