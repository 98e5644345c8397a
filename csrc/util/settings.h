// Environment variables. Spaces and letter case are forgiven, and an empty value means unset.
// A malformed value throws an error that names the variable and what it accepts.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace npu::settings {

std::string lowered(std::string value);

std::optional<std::string> text(const char* name);
std::optional<int64_t> integer(const char* name, int64_t lowest, int64_t highest);
// A duration that may have a fraction.
std::optional<double> seconds(const char* name);
// 1, true, yes or on; 0, false, no or off.
std::optional<bool> flag(const char* name);
// A size such as 512MiB, 1.5 GB or 1048576. KB is 1000 bytes; KiB and K are 1024.
std::optional<uint64_t> bytes(const char* name, uint64_t lowest, uint64_t highest);

struct VisibleDevices {
  // By device index: ascending, unless TORCH_NPU_DEVICE_ORDER lists them otherwise.
  std::vector<int> physical_ids;
  // Why the list is shorter than ASCEND_RT_VISIBLE_DEVICES suggests; empty if it is not.
  std::string problem;
};
VisibleDevices visible_devices(int installed);

}  // namespace npu::settings
