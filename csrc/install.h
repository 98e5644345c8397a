// Makes `npu` a device of PyTorch. Loading the library alone registers nothing.
#pragma once

#include <string>

namespace npu {

// Call one of these, once. `notice` goes to stderr when local rank 0 first opens a device.
void install_host_driver(const std::string& notice);
// If it cannot start, `why_chosen` follows the cause.
void install_cann_driver(const std::string& why_chosen);
// A device type without devices, whose first use fails with `reason`.
void install_without_driver(const std::string& reason);

}  // namespace npu
