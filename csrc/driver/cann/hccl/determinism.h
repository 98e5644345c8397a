// Whether HCCL reduces in a fixed order, which by default it does not.
#pragma once

namespace npu::cann {

class Device;

// kPreferred warns where kRequired raises.
enum class Determinism { kOff, kPreferred, kRequired };

// The driver cannot see PyTorch's setting, so it is given a way to ask, before any group is made.
void set_determinism_source(Determinism (*source)());
Determinism wanted_determinism();

// By HCCL_DETERMINISTIC, whatever is wanted.
bool is_always_deterministic();
// Why a communicator keeps the mode that it was made with. Null if the mode can be switched.
const char* why_determinism_is_fixed();
// For the device's communicators, present and future. The caller holds the device's HCCL mutex.
void switch_determinism(Device& device, bool is_on);

}  // namespace npu::cann
