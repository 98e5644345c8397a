#include "driver/host/collectives/frame_channel.h"

#include <cstring>

#include "driver/host/collectives/network.h"

namespace npu::host {

size_t FrameChannel::header_bytes(int node, bool first) const {
  static_assert(sizeof(Signature) <= kCacheLine);
  const size_t pairs = topology_.locals().size() * topology_.members[node].size();
  return first ? round_up(sizeof(Signature) + pairs * sizeof(uint64_t), kCacheLine) : 0;
}

std::byte* FrameChannel::outgoing_data(int to, bool first) {
  group_.collectives.outgoing_frame.resize(kFrameCapacity);
  if (first) write_header(to);
  return group_.collectives.outgoing_frame.data() + header_bytes(to, first);
}

void FrameChannel::write_header(int to) {
  const Signature& signature = descriptors_.signature();
  std::byte* frame = group_.collectives.outgoing_frame.data();
  std::memcpy(frame, &signature, sizeof(signature));
  auto* count = reinterpret_cast<uint64_t*>(frame + sizeof(signature));
  for (int source : topology_.locals()) {
    for (int destination : topology_.members[to]) {
      *count++ =
          signature.flows(source, destination) ? descriptors_.offered(source, destination) : 0;
    }
  }
}

void FrameChannel::check_header(int from, const std::byte* frame) const {
  const Signature& ours = descriptors_.signature();
  Signature theirs;
  std::memcpy(&theirs, frame, sizeof(theirs));
  if (!ours.agrees_with(theirs)) {
    const auto line = [&](int node, const Signature& signature) {
      return concat("  ", group_.name_ranks(topology_.members[node]), " called ",
                    signature.describe(group_.global_ranks()), "\n");
    };
    throw descriptors_.mismatch(line(topology_.node, ours) + line(from, theirs));
  }
  const auto* count = reinterpret_cast<const uint64_t*>(frame + sizeof(theirs));
  for (int source : topology_.members[from]) {
    for (int destination : topology_.locals()) {
      const uint64_t offered = *count++;
      if (!ours.flows(source, destination)) continue;
      const uint64_t expected = descriptors_.expected(destination, source);
      if (offered != expected) {
        throw descriptors_.count_mismatch(source, offered, destination, expected);
      }
    }
  }
}

std::byte* FrameChannel::exchange(int to, size_t bytes, int from, bool expects, bool first,
                                  std::byte* frame) {
  Messages send, receive;
  if (first || bytes > 0) {
    send = {{topology_.members[to].front(), kFrameChannel, group_.collectives.outgoing_frame.data(),
             header_bytes(to, first) + bytes}};
  }
  if (first || expects) {
    receive = {{topology_.members[from].front(), kFrameChannel, frame, kFrameCapacity}};
  }
  group_.check();  // A rank that left early may have reused the buffer that was just read.
  exchange_or_throw(group_, descriptors_.signature().kind, send, receive);
  if (first) check_header(from, frame);
  return frame + header_bytes(from, first);
}

}  // namespace npu::host
