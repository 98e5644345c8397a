#include "distributed/watchdog/config.h"

#include "util/settings.h"

namespace npu::watchdog {
namespace {

std::optional<double> read_grace() {
  auto mode = settings::integer("TORCH_HCCL_ASYNC_ERROR_HANDLING", 0, 3);
  if (!mode) mode = settings::integer("HCCL_ASYNC_ERROR_HANDLING", 0, 3);
  const double grace = settings::seconds("TORCH_HCCL_GRACE_PERIOD_SEC").value_or(120);
  return mode.value_or(1) % 2 == 1 ? std::optional(grace) : std::nullopt;
}

}  // namespace

Config Config::read() {
  constexpr const char* kSwitch = "TORCH_NPU_WATCHDOG";
  return {
      .is_on = settings::lowered(settings::text(kSwitch).value_or("")) == "all" ||
               settings::flag(kSwitch).value_or(true),
      .grace = read_grace(),
      .recorder_size = static_cast<size_t>(
          settings::integer("TORCH_HCCL_TRACE_BUFFER_SIZE", 0, 10'000'000).value_or(2000)),
  };
}

}  // namespace npu::watchdog
