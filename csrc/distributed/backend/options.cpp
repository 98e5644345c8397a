#include "distributed/backend/options.h"

#include "core/runtime/errors.h"
#include "util/settings.h"

namespace npu::hccl {
namespace {

struct NumberKey {
  std::string_view name;
  int64_t lowest;
  int64_t highest;
};

constexpr NumberKey kNumberKeys[] = {
    {"hccl_buffer_size", 1, UINT32_MAX},   {"qos_traffic_class", 0, 255},
    {"qos_service_level", 0, 7},           {"hccl_sdma_qos", 0, UINT32_MAX},
    {"hccl_op_expansion_mode", 0, 3},      {"hccl_exec_timeout", 0, INT32_MAX},
    {"hccl_world_rank_id", 0, UINT32_MAX}, {"hccl_job_id", 0, INT64_MAX},
};

constexpr std::string_view kTextKeys[] = {"group_name", "hccl_algo", "hccl_retry_enable",
                                          "hccl_retry_params", "hccl_buffer_name"};

}  // namespace

void check_config(const driver::Config& config) {
  for (const auto& [key, value] : config) {
    const auto* number = std::get_if<int64_t>(&value);
    const auto* rule = std::ranges::find(kNumberKeys, key, &NumberKey::name);
    if (rule != std::end(kNumberKeys)) {
      if (number != nullptr && *number >= rule->lowest && *number <= rule->highest) continue;
      raise(dist_error(number ? Code::kValue : Code::kType, "hccl_config['", key,
                       "'] must be an int from ", rule->lowest, " to ", rule->highest, "."));
    } else if (std::ranges::count(kTextKeys, key) == 0) {
      TORCH_WARN("hccl_config['", key, "'] is not a known setting and is ignored.");
    } else if (!std::holds_alternative<std::string>(value)) {
      raise(dist_error(Code::kType, "hccl_config['", key, "'] must be a str."));
    }
  }
}

Settings Settings::read() {
  auto blocking_wait = settings::flag("TORCH_HCCL_BLOCKING_WAIT");
  if (!blocking_wait) blocking_wait = settings::flag("HCCL_BLOCKING_WAIT");
  return {
      static_cast<MemoryReuse>(settings::integer("MULTI_STREAM_MEMORY_REUSE", 0, 3).value_or(1)),
      blocking_wait.value_or(false), settings::flag("TORCH_HCCL_NAN_CHECK").value_or(false)};
}

}  // namespace npu::hccl
