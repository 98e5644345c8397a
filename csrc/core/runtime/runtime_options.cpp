#include "core/runtime/runtime_options.h"

#include <c10/util/Exception.h>

#include "core/check/findings.h"
#include "core/runtime/device.h"
#include "core/runtime/errors.h"
#include "util/settings.h"

namespace npu {
namespace {

std::atomic<SyncDebugMode> current_sync_debug_mode{SyncDebugMode::kOff};

int read_pool_size() {
  const std::string value = settings::text("STREAMS_PER_DEVICE").value_or("32");
  if (value == "8") return 8;
  if (value != "32" && !settings::flag("TORCH_NPU_WARNING_DISABLE").value_or(false)) {
    TORCH_WARN_ONCE("STREAMS_PER_DEVICE='", value,
                    "' is not valid, so 32 is used. Set it to 8 or 32.");
  }
  return kStreamPoolSize;
}

bool read_saturation() {
  const bool is_forced = settings::flag("INF_NAN_MODE_FORCE_DISABLE").value_or(false);
  if (!settings::flag("INF_NAN_MODE_ENABLE").value_or(true) && !is_forced) {
    raise(framework_error(Code::kValue, "INF_NAN_MODE_ENABLE='0' asks for saturating arithmetic, ",
                          "which hides overflow. Set it to 1, or confirm with ",
                          "INF_NAN_MODE_FORCE_DISABLE=1."));
  }
  return is_forced;
}

}  // namespace

RuntimeOptions read_runtime_options() {
  settings::integer("TASK_QUEUE_ENABLE", 0, 2);  // Only checked: there is no launch queue.
  RuntimeOptions read;
  read.launch_blocking = settings::flag("ASCEND_LAUNCH_BLOCKING").value_or(false);
  read.streams_per_device = read_pool_size();
  if (const auto seconds = settings::integer("ACL_DEVICE_SYNC_TIMEOUT", 1, INT32_MAX)) {
    read.device_sync_timeout = std::chrono::seconds(*seconds);
  }
  read.sanitizes = settings::flag("TORCH_NPU_SANITIZER").value_or(false) || findings::is_wanted();
  read.saturates = read_saturation();
  return read;
}

RuntimeOptions& runtime_options() {
  static constinit RuntimeOptions fixed;
  return fixed;
}

RuntimeOptions prospective_runtime_options() {
  return is_initialized() ? runtime_options() : read_runtime_options();
}

void set_sync_debug_mode(SyncDebugMode mode) {
  current_sync_debug_mode = mode;
}

SyncDebugMode sync_debug_mode() {
  return current_sync_debug_mode.load(std::memory_order_relaxed);
}

void note_synchronization() {
  constexpr const char* kText = "called a synchronizing NPU operation";
  const SyncDebugMode mode = sync_debug_mode();
  if (mode == SyncDebugMode::kError) raise(framework_error(Code::kAcl, kText));
  if (mode == SyncDebugMode::kWarn) TORCH_WARN(kText);
}

}  // namespace npu
