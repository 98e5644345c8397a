// What can be learnt about CANN and the cards without opening one.
#pragma once

#include <filesystem>

#include "driver/api/driver.h"

namespace npu::cann {

// As Driver::version.
std::string installed_version(const std::string& component);

// No devices, and the reason, if CANN is missing, incomplete or too old, or the device nodes in the
// folder leave no card to open.
driver::Inventory take_inventory(const std::filesystem::path& device_nodes = "/dev");

// Before the first device is opened. It may be called again.
void start_runtime();
// For good, and only if it was start_runtime() in this process that started it.
void stop_runtime();
bool has_runtime_stopped();

}  // namespace npu::cann
