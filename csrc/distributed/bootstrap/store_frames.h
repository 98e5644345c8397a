// When a TCPStore's server has gone, PyTorch logs each failed call with its C++ frames, before the
// caller can catch the error. From our calls they would bury the verdict on the server's host.
#pragma once

namespace npu::hccl {

// While one exists, the c10::Errors of its thread have no frames.
class WithoutFrames {
 public:
  WithoutFrames();
  WithoutFrames(const WithoutFrames&) = delete;
  ~WithoutFrames();
};

// Makes that so, through PyTorch's hook for stack traces. Once, before any store is used.
void install_frame_filter();

}  // namespace npu::hccl
