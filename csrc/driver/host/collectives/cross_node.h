// The part of a collective that crosses nodes.
//
// What one node has for another is a sequence of pieces,
// reduced over the node first if the collective reduces. Leaders exchange those sequences pair by
// pair, in frames of fixed size, and deliver each frame to their node through the control block.
// A large piece that only one rank wants gains nothing by that, and goes from rank to rank instead.
#pragma once

#include "driver/host/collectives/descriptors.h"

namespace npu::host {

// Called by every rank after the first barrier. Blocks until the collective has ended here.
void cross_nodes(Group& group, const driver::Operation& operation, const Descriptors& descriptors);

}  // namespace npu::host
