// The operator dump: one safetensors file for each call of a kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "driver/api/operator_controls.h"

namespace npu::ops {

// Safe to use from any thread.
class Dump {
 public:
  // CPU tensors that own their memory, by their names in the file.
  using Entries = std::vector<std::pair<std::string, at::Tensor>>;

  // Makes a new folder inside the requested one, so that ranks and runs never share files.
  explicit Dump(driver::DumpRequest request);

  const driver::DumpRequest& request() const { return request_; }
  bool covers(const c10::OperatorName& name) const;
  // Copies the tensors and numbers in `value`, and passes over anything else.
  static void collect(const std::string& name, const c10::IValue& value, Entries& entries);
  void write(const c10::OperatorName& name, int device, const Entries& entries);
  // The operators that the request names, and that no file has been written for.
  std::vector<std::string> missed();

 private:
  const driver::DumpRequest request_;
  const std::string folder_;
  std::atomic<uint64_t> calls_{0};
  std::mutex mutex_;  // Guards `missed_`.
  std::vector<std::string> missed_ = request_.operators;
};

}  // namespace npu::ops
