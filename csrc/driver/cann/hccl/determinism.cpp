#include "driver/cann/hccl/determinism.h"

#include "driver/cann/hccl/hccl_comm.h"
#include "util/settings.h"

namespace npu::cann {
namespace {

constexpr const char* kDeterministicVariable = "HCCL_DETERMINISTIC";

Determinism (*determinism_source)() = [] { return Determinism::kOff; };

}  // namespace

void set_determinism_source(Determinism (*source)()) {
  determinism_source = source;
}

Determinism wanted_determinism() {
  return determinism_source();
}

bool is_always_deterministic() {
  return settings::lowered(settings::text(kDeterministicVariable).value_or("")) == "strict" ||
         settings::flag(kDeterministicVariable).value_or(false);
}

const char* why_determinism_is_fixed() {
  // Even if it is empty. HcclSetConfig then succeeds and does nothing.
  if (std::getenv(kDeterministicVariable) != nullptr) return "HCCL_DETERMINISTIC is set";
  return is_old_hccl() || !HcclSetConfig.exists() ? "this HCCL is too old" : nullptr;
}

void switch_determinism(Device& device, bool is_on) {
  // The call sets the process's default, and the communicators of the current device.
  static std::mutex mutex;
  static bool is_default = false;
  static auto& is_on_device = *new std::map<int, bool>;
  const std::lock_guard lock(mutex);
  if (is_default == is_on && is_on_device[device.index()] == is_on) return;
  const std::lock_guard walking(communicator_list_mutex());
  device.bind();
  HcclSetConfig(kDeterministicSetting, is_on);
  is_default = is_on_device[device.index()] = is_on;
}

}  // namespace npu::cann
