// The grammar of TORCH_NPU_FAULTS.
#pragma once

#include <cstdint>
#include <vector>

namespace npu::host {

enum class FaultKind { kBitFlip, kSlowDevice, kBadLink, kSlowLink, kUce };

struct FaultSetting {
  FaultKind kind;
  int device = -1;  // A physical id; of a link, the lower one.
  int peer = -1;    // A link's higher one.
  double factor = 1;
  uint64_t after = 0;
  double rate = 1;
};

// Throws an error that names the entry at fault, and why.
std::vector<FaultSetting> read_fault_settings(int installed_devices);

}  // namespace npu::host
