// Makes up for what a driver lacks, with the device's own operators before and after the operation:
// averages and scaled sums, dtypes that it cannot reduce, and tensors that lie apart.
#pragma once

#include "distributed/backend/request.h"
#include "driver/api/communicator.h"

namespace npu::hccl {

// Notes in the request whether it needs emulation, and which. False if even that cannot reduce it.
[[nodiscard]] bool choose_route(const driver::Communicator& communicator, Request& request);

// All of it, the launch included, must happen on the current stream.
class EmulatedCollective {
 public:
  EmulatedCollective(const Request& request, int group_size);

  const driver::Operation& operation() const { return operation_; }
  void finish() const;

 private:
  at::Tensor view(const driver::Span& span) const;
  at::Tensor pack(std::vector<driver::Span>& spans, at::ScalarType type) const;
  void copy(const at::Tensor& destination, const at::Tensor& source) const;

  const c10::Device device_;
  at::ScalarType seen_as_;
  driver::Operation operation_;
  std::vector<driver::Span> outputs_;  // The caller's.
  at::Tensor packed_inputs_, packed_outputs_;
  int divisor_ = 1;
};

}  // namespace npu::hccl
