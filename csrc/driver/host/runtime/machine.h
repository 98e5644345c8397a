// The machine's processors, described as a device.
#pragma once

#include "driver/api/runtime.h"

namespace npu::host {

inline constexpr int kMostDevices = 64;

driver::Properties machine_properties(int physical_id);
// How busy all processors are, in percent. It watches them for a tenth of a second.
int machine_utilization();

}  // namespace npu::host
