// The frames of one collective between this node's leader and the others'.
//
// The first frame between two nodes always travels, and starts with a header: the signature, then
// the count for each source of the one node and destination of the other.
#pragma once

#include "driver/host/collectives/descriptors.h"

namespace npu::host {

// `to` and `from` are nodes.
class FrameChannel {
 public:
  FrameChannel(Group& group, const Descriptors& descriptors)
      : group_(group), topology_(group.topology()), descriptors_(descriptors) {}

  // Where to put what exchange() will send.
  std::byte* outgoing_data(int to, bool first);
  // Sends `bytes` of that, and receives into `frame` if this node expects data or a header. Returns
  // where the received data starts. Throws if the nodes disagree or a connection is lost.
  std::byte* exchange(int to, size_t bytes, int from, bool expects, bool first, std::byte* frame);

 private:
  size_t header_bytes(int node, bool first) const;
  void write_header(int to);
  void check_header(int from, const std::byte* frame) const;

  Group& group_;
  const Topology& topology_;
  const Descriptors& descriptors_;
};

}  // namespace npu::host
