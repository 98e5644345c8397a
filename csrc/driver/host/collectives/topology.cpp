#include "driver/host/collectives/topology.h"

#include <unordered_map>

namespace npu::host {

Topology::Topology(const std::vector<std::string>& identities, int rank) : rank(rank) {
  std::unordered_map<std::string, int> numbers;
  for (const std::string& identity : identities) {
    const auto [entry, is_new] = numbers.try_emplace(identity, node_count());
    if (is_new) members.emplace_back();
    std::vector<int>& local_peers = members[entry->second];
    slot_of.push_back(static_cast<int>(local_peers.size()));
    local_peers.push_back(size());
    node_of.push_back(entry->second);
  }
  node = node_of[rank];
  slot = slot_of[rank];
}

}  // namespace npu::host
