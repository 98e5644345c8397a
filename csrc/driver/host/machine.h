// The machine's processors, described as a device.
#pragma once

#include "driver/runtime.h"

namespace npu::host {

driver::Properties machine_properties(int physical_id);
// How busy all processors are, in percent. It watches them for a tenth of a second.
int machine_utilization();

}  // namespace npu::host
