#include "distributed/watchdog/config.h"

#include <c10/util/Exception.h>

#include <filesystem>

#include "driver/settings.h"

namespace npu::watchdog {
namespace {

// The script may change its directory later.
std::optional<std::string> path_setting(const char* name) {
  const auto path = settings::text(name);
  return path ? std::optional(std::filesystem::absolute(*path).string()) : std::nullopt;
}

std::optional<double> read_grace() {
  auto mode = settings::integer("TORCH_HCCL_ASYNC_ERROR_HANDLING", 0, 3);
  if (!mode) mode = settings::integer("HCCL_ASYNC_ERROR_HANDLING", 0, 3);
  const double grace = settings::seconds("TORCH_HCCL_GRACE_PERIOD_SEC").value_or(120);
  return mode.value_or(1) % 2 == 1 ? std::optional(grace) : std::nullopt;
}

double read_status_interval() {
  const auto interval = settings::integer("TORCH_HCCL_STATUS_SAVE_INTERVAL", INT32_MIN, INT32_MAX);
  if (interval.value_or(1) > 0) return static_cast<double>(interval.value_or(2));
  TORCH_WARN("TORCH_HCCL_STATUS_SAVE_INTERVAL must be positive, so 2 seconds are used.");
  return 2;
}

}  // namespace

Config Config::read() {
  Config config{
      .is_on = settings::flag("TORCH_NPU_WATCHDOG").value_or(true),
      .stall_limit = settings::seconds("TORCH_HCCL_STALL_WARN_SEC").value_or(30),
      .heartbeat_limit = settings::seconds("TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC").value_or(60),
      .grace = read_grace(),
      .run_id = settings::text("TORCHELASTIC_RUN_ID"),
      .incident_folder = path_setting("TORCH_NPU_INCIDENT_DIR"),
      .dump_prefix = path_setting("TORCH_HCCL_DEBUG_INFO_TEMP_FILE"),
      .pipe_prefix = path_setting("TORCH_HCCL_DEBUG_INFO_PIPE_FILE"),
      .status_folder = std::nullopt,
      .status_interval = read_status_interval(),
      .recorder_size = static_cast<size_t>(
          settings::integer("TORCH_HCCL_TRACE_BUFFER_SIZE", 0, 10'000'000).value_or(2000)),
  };
  if (config.run_id == "none") config.run_id.reset();  // torchrun's default.
  if (settings::flag("TORCH_HCCL_STATUS_SAVE_ENABLE").value_or(false)) {
    config.status_folder = path_setting("TORCH_HCCL_STATUS_SAVE_PATH").value_or("/tmp");
  }
  return config;
}

}  // namespace npu::watchdog
