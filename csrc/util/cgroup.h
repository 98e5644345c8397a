// The limits of this process's control group, of either version. Its ancestors' count too.
#pragma once

#include <cstdint>
#include <filesystem>

namespace npu {

// Physical memory, or the limit if that is lower.
uint64_t usable_memory();

// How many cores' worth of time the group may use; infinite without a quota. `root` is for tests.
double cpu_quota(const std::filesystem::path& root = "/");

}  // namespace npu
