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

// Whether `torch-npu stand-in` wrote this folder, for programs that insist on ASCEND_HOME_PATH.
inline bool is_stand_in(const std::filesystem::path& home) {
  std::error_code unreadable;
  return std::filesystem::exists(home / "torch_npu_stand_in.txt", unreadable);
}

// From the environment and the files under `root`. Throws if TORCH_NPU_DRIVER is malformed.
Choice choose(const std::filesystem::path& root = "/");

}  // namespace npu::driver
