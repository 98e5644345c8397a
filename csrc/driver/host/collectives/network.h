// How a group uses the network between its nodes.
#pragma once

#include "driver/host/collectives/group.h"

namespace npu::host {

using Messages = driver::Network::Messages;

inline constexpr size_t kLargestMessage = 64 << 20;

// Collectives use the first two. Transfers use the others, by the role of the rank that writes.
enum NetworkChannel { kFrameChannel, kPieceChannel, kFromSender, kFromReceiver };

// For a collective of that kind, with one node in each direction. Throws if the group has ended or
// a connection is lost.
void exchange_or_throw(Group& group, driver::Kind kind, const Messages& sends,
                       const Messages& receives);

}  // namespace npu::host
