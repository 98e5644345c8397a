// Decides which operations the faults of TORCH_NPU_FAULTS affect. Only the code that injects them
// may ask: a check that looked here would prove nothing.
//
// Each process counts its own operations, from any thread. Whether the n-th is affected depends
// only on n and the setting, so runs repeat.
#pragma once

#include <atomic>
#include <chrono>
#include <optional>

#include "driver/host/faults/fault_setting.h"

namespace npu::host {

// Reads the setting, once it is valid. Call it before a device opens.
void load_faults(int installed_devices);

inline std::atomic<bool> has_device_faults{false};
inline std::atomic<bool> has_link_faults{false};

struct InjectedFault {
  double factor;
  uint64_t random;  // For choosing what to corrupt.
};

// Counts one operation of a device, or of the link between two. Ids are physical.
std::optional<InjectedFault> injected_fault(FaultKind kind, int device, int peer = -1);

// Counts one operation. True at most once for each `uce` in the setting.
inline bool injects_uce(int device) {
  return injected_fault(FaultKind::kUce, device).has_value();
}

// Makes the work that began at `start`, and has just ended, last `factor` times as long.
class Delay {
 public:
  Delay(std::chrono::steady_clock::time_point start, double factor);
  // Passes a few milliseconds of it. False once it is over.
  bool spin() const;

 private:
  std::chrono::steady_clock::time_point end_;
};

}  // namespace npu::host
