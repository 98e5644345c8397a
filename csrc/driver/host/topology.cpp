#include "driver/host/topology.h"

#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <unordered_map>

#include "driver/settings.h"
#include "driver/text.h"

namespace npu::host {

std::string node_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  char host[256] = {};
  gethostname(host, sizeof(host) - 1);
  const auto inode = [](const char* path) {
    struct stat status{};
    return stat(path, &status) == 0 ? status.st_ino : 0;
  };
  return concat(boot, "/", host, "/", inode("/proc/self/ns/net"), "/", inode("/proc/self/ns/pid"),
                "/", geteuid(), "/", settings::text("TORCH_NPU_NODE_ID").value_or(""));
}

Topology::Topology(const std::vector<std::string>& identities, int rank) : rank(rank) {
  std::unordered_map<std::string, int> numbers;
  for (const std::string& identity : identities) {
    const auto [entry, is_new] = numbers.try_emplace(identity, node_count());
    if (is_new) members.emplace_back();
    std::vector<int>& neighbours = members[entry->second];
    seat_of.push_back(static_cast<int>(neighbours.size()));
    neighbours.push_back(size());
    node_of.push_back(entry->second);
  }
  node = node_of[rank];
  seat = seat_of[rank];
}

}  // namespace npu::host
