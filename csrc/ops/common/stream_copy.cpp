#include "ops/common/stream_copy.h"

#include <c10/core/StreamGuard.h>

#include "core/runtime/stream.h"

namespace npu::ops {
namespace {

StreamCopy copy_between_layouts = [](c10::Stream stream, const at::Tensor& destination,
                                     const at::Tensor& source) {
  const c10::StreamGuard on_stream(stream);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  destination.copy_(source);
};

}  // namespace

void set_stream_copy(StreamCopy copy) {
  copy_between_layouts = copy;
}

void copy_on_stream(c10::Stream stream, const at::Tensor& destination, const at::Tensor& source) {
  if (!destination.is_contiguous() || !source.is_contiguous())
    return copy_between_layouts(stream, destination, source);
  driver_stream(stream).copy(destination.mutable_data_ptr(), source.const_data_ptr(),
                             source.nbytes(), driver::CopyKind::kDeviceToDevice);
}

}  // namespace npu::ops
