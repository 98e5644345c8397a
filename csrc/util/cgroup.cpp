#include "util/cgroup.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <vector>

namespace npu {
namespace {

// The group's folder and its ancestors', in the unified hierarchy and in the controller's own.
std::vector<std::filesystem::path> cgroup_folders(const std::filesystem::path& root,
                                                  const std::string& controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  // Lines read "id:controllers:/path", with commas between controllers.
  for (std::string line; std::getline(groups, line);) {
    const size_t path = line.find(":/");
    std::string names = line.substr(0, path) + ",";
    std::ranges::replace(names, ':', ',');
    const bool is_unified = line.starts_with("0::");
    if (!is_unified && names.find("," + controller + ",") == names.npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / (is_unified ? "" : controller));
    for (const auto& part : std::filesystem::path(line.substr(path + 2))) {
      folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

}  // namespace

uint64_t usable_memory() {
  uint64_t least = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * getpagesize();
  for (const auto& folder : cgroup_folders("/", "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (uint64_t limit; std::ifstream(folder / file) >> limit) least = std::min(least, limit);
    }
  }
  return least;
}

double cpu_quota(const std::filesystem::path& root) {
  double least = INFINITY;
  for (const auto& folder : cgroup_folders(root, "cpu")) {
    double quota = 0, period = 0;  // No quota reads "max", or -1.
    std::ifstream(folder / "cpu.max") >> quota >> period;
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) least = std::min(least, quota / period);
  }
  return least;
}

}  // namespace npu
