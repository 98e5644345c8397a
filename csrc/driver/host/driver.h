// The host driver: devices made of this machine's memory and cores.
#pragma once

#include "driver/driver.h"

namespace npu::host {

inline constexpr int kMostDevices = 64;

std::unique_ptr<driver::Driver> create_driver();

}  // namespace npu::host
