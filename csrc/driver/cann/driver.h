#pragma once

#include "driver/api/driver.h"

namespace npu::cann {

// It loads nothing until it is asked for its inventory. If that is empty, it ends with `advice`.
std::unique_ptr<driver::Driver> create_driver(std::string advice = "");

}  // namespace npu::cann
