// Ranks as threads of one process, so that sanitizers see all of them. They use only the seam.
#pragma once

#include <functional>
#include <string>

#include "driver/api/driver.h"

namespace npu::test {

inline constexpr auto kLong = std::chrono::seconds(120);
inline const driver::DType kInt32("int32", 4, driver::Arithmetic::kInt32);

// The host driver, or with TORCH_NPU_DRIVER=cann that one, on the double.
driver::Driver& the_driver();
bool is_host();

// Device memory with known contents.
class Buffer {
 public:
  Buffer(driver::Device& device, const std::vector<int32_t>& values);
  Buffer(const Buffer&) = delete;
  ~Buffer() { device_.free(data_); }

  driver::Span span() const { return {data_, count_}; }
  // Equal parts.
  std::vector<driver::Span> split(int parts) const;
  std::vector<int32_t> read() const;

 private:
  driver::Device& device_;
  const size_t count_;
  void* const data_;
};

struct Rank {
  // Returns once the operation has ended, well or not.
  driver::Stage run(const driver::Operation& operation, bool here = false);
  std::shared_ptr<driver::LaunchStatus> launch(const driver::Operation& operation,
                                               driver::Stream& on);

  int rank;
  int size;
  driver::Device& device;
  driver::Stream& stream;
  driver::Stream& sending;
  driver::Stream& receiving;
  driver::Communicator& communicator;
  std::function<void()> barrier;  // A barrier that does not use the driver.
};

// `nodes` gives each rank's node, as in "aab".
void run_job(const std::string& nodes, const std::function<void(Rank&)>& body);

}  // namespace npu::test
