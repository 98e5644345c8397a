// The host driver: devices made of this machine's memory and cores.
#pragma once

#include "driver/api/driver.h"

namespace npu::host {

// Its kernels are ATen's and live above the seam, so their controls are handed in.
std::unique_ptr<driver::Driver> create_driver(driver::OperatorControls* controls = nullptr);

}  // namespace npu::host
