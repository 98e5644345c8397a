// Stopping a device with its groups, and making it usable again. Any thread may call these.
#pragma once

#include "core/runtime/device.h"

namespace npu::hccl {

// Pauses the watchdog and aborts all work. Until the restart, every use raises FORCE STOP.
void stop_device(DeviceIndex index);
// Closes the device's groups and repairs it. A failed device is stopped first if need be, and
// nothing happens to one that has neither failed nor been stopped.
void restart_device(DeviceIndex index);

struct Damage {
  std::vector<driver::MemoryRange> memory;
  std::string error;  // What the device failed with, if it has.
};
// Since the last restart.
Damage find_damage(DeviceIndex index);

}  // namespace npu::hccl
