// Process-wide settings of the device, under the names that Ascend scripts use.
#pragma once

#include <optional>

#include "driver/api/runtime.h"

namespace npu {

inline constexpr int kStreamPoolSize = 32;

struct RuntimeOptions {
  bool launch_blocking = false;                        // ASCEND_LAUNCH_BLOCKING
  int streams_per_device = kStreamPoolSize;            // STREAMS_PER_DEVICE
  std::optional<driver::Timeout> device_sync_timeout;  // ACL_DEVICE_SYNC_TIMEOUT
  bool sanitizes = false;                              // TORCH_NPU_SANITIZER
  bool saturates = false;                              // INF_NAN_MODE_FORCE_DISABLE
};

// From the environment as it is now. Throws if a variable is malformed.
RuntimeOptions read_runtime_options();
// As they were when initialize() was called, which alone writes them.
RuntimeOptions& runtime_options();
// The same, or what they would be if initialize() were called now.
RuntimeOptions prospective_runtime_options();

enum class SyncDebugMode { kOff, kWarn, kError };

void set_sync_debug_mode(SyncDebugMode mode);
SyncDebugMode sync_debug_mode();
// Call where a card would make the program wait for a stream.
void note_synchronization();

}  // namespace npu
