// A copy between two layouts that never makes its caller wait, which a host kernel would.
#pragma once

#include <ATen/core/Tensor.h>

namespace npu::ops {

// The tensors have one size, dtype and device, and do not overlap. Their memory must last until the
// stream has passed the copy. Autograd sees no write.
void copy_on_stream(c10::Stream stream, const at::Tensor& destination, const at::Tensor& source);

// For a driver whose own `copy_` waits for the stream.
using StreamCopy = decltype(&copy_on_stream);
void set_stream_copy(StreamCopy copy);
void enqueue_host_copy(c10::Stream stream, const at::Tensor& destination, const at::Tensor& source);

}  // namespace npu::ops
