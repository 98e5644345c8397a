#include "driver/host/collectives/network.h"

#include <set>

namespace npu::host {

void exchange_or_throw(Group& group, driver::Kind kind, const Messages& sends,
                       const Messages& receives) try {
  group.network().exchange(sends, receives);
} catch (const std::exception&) {
  group.check();
  const Topology& topology = group.topology();
  std::set<int> ranks;
  for (const Messages* messages : {&sends, &receives}) {
    if (messages->empty()) continue;
    for (int rank : topology.members[topology.node_of[messages->front().peer]]) ranks.insert(rank);
  }
  throw dist_error(Code::kHccl, name_of(kind), " in group '", group.name(),
                   "' lost its connection to another node. A rank there has exited, failed or ",
                   "destroyed the group: see the output of ",
                   group.name_ranks({ranks.begin(), ranks.end()}), ".");
}

}  // namespace npu::host
