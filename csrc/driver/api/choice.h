// Chooses the driver. A job that was meant for a card must never end up on the CPU.
#pragma once

#include <filesystem>
#include <string>

namespace npu::driver {

struct Choice {
  std::string name;  // "host" or "cann".
  // For cann, what to add if it cannot start. For host, a notice, unless it was asked for.
  std::string remark;
};

// From the environment and the files under `root`. Throws if TORCH_NPU_DRIVER is malformed.
Choice choose(const std::filesystem::path& root = "/");

}  // namespace npu::driver
