#include "driver/host/collectives/network.h"

#include <algorithm>
#include <set>

namespace npu::host {

Messages cut_into_messages(int peer, NetworkChannel channel, void* data, size_t bytes) {
  constexpr size_t kLargestMessage = 64 << 20;
  Messages messages;
  for (size_t done = 0; done < bytes; done += kLargestMessage) {
    messages.push_back({peer, channel, static_cast<std::byte*>(data) + done,
                        std::min(kLargestMessage, bytes - done)});
  }
  return messages;
}

void exchange_or_throw(Group& group, driver::Kind kind, const Messages& sends,
                       const Messages& receives) {
  const Topology& topology = group.topology();
  const auto node_of = [&](const Messages& messages) {
    return messages.empty() ? 0 : topology.node_of[messages.front().peer] + 1;
  };
  RankSlot& slot = group.control().slot(topology.slot);
  slot.sends_to_node = node_of(sends);
  slot.receives_from_node = node_of(receives);
  try {
    group.network().exchange(sends, receives);
  } catch (const std::exception&) {
    group.check();
    throw dist_error(Code::kHccl, name_of(kind), " in group '", group.name(),
                     "' lost its connection to another node. A rank there has exited, failed or ",
                     "destroyed the group: see the output of ",
                     group.name_ranks(awaited_remote_ranks(group, topology.slot)), ".");
  }
  slot.sends_to_node = slot.receives_from_node = 0;
}

std::vector<int> awaited_remote_ranks(const Group& group, int slot) {
  const Topology& topology = group.topology();
  const RankSlot& shown = group.control().slot(slot);
  std::set<int> ranks;
  for (const int node : {shown.sends_to_node - 1, shown.receives_from_node - 1}) {
    if (node < 0 || node >= topology.node_count()) continue;
    ranks.insert(topology.members[node].begin(), topology.members[node].end());
  }
  return {ranks.begin(), ranks.end()};
}

}  // namespace npu::host
