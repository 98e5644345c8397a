// How a group uses the network between its nodes.
#pragma once

#include "driver/host/collectives/group.h"

namespace npu::host {

using Messages = driver::Network::Messages;

// Collectives use the first two. Transfers use the others, by the role of the rank that writes.
enum NetworkChannel { kFrameChannel, kPieceChannel, kFromSender, kFromReceiver };

Messages cut_into_messages(int peer, NetworkChannel channel, void* data, size_t bytes);

// For a collective of that kind, with one node in each direction. Throws if the group has ended or
// a connection is lost.
void exchange_or_throw(Group& group, driver::Kind kind, const Messages& sends,
                       const Messages& receives);
// Those of the nodes with which a local rank is in such an exchange, in ascending order.
std::vector<int> awaited_remote_ranks(const Group& group, int slot);

}  // namespace npu::host
