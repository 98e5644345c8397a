// Which ranks of a group share a node.
#pragma once

#include <string>
#include <vector>

namespace npu::host {

struct Topology {
  Topology(const std::vector<std::string>& identities, int rank);

  int size() const { return static_cast<int>(node_of.size()); }
  int node_count() const { return static_cast<int>(members.size()); }
  const std::vector<int>& locals() const { return members[node]; }
  bool is_local(int other) const { return node_of[other] == node; }

  std::vector<std::vector<int>> members;  // Ranks by node, ascending. The first is the leader.
  std::vector<int> node_of;               // By rank.
  std::vector<int> slot_of;               // By rank: its position among its node's members.
  int rank;
  int node;
  int slot;
};

}  // namespace npu::host
