// The shared memory through which the ranks of one group on one node coordinate. All of it is
// valid when zeroed, and pages that a group never needs are never touched.
#pragma once

#include <atomic>
#include <span>

#include "driver/host/collectives/core_balancer.h"
#include "driver/host/collectives/signature.h"
#include "driver/host/collectives/spin_wait.h"
#include "driver/host/runtime/futex_condition.h"
#include "driver/host/runtime/machine.h"
#include "util/error.h"
#include "util/os.h"

namespace npu::host {

inline constexpr size_t kCacheLine = 64;
// Inputs up to this size travel in the descriptor, which saves a barrier or two.
inline constexpr size_t kPayloadBytes = 16 << 10;
// Data between nodes travels in frames of this size.
inline constexpr size_t kFrameBytes = 512 << 10;
// A first frame also holds a signature, and a count for each pair of ranks of the two nodes.
inline constexpr size_t kFrameCapacity =
    kFrameBytes + kCacheLine + kMostDevices * kMostDevices * sizeof(uint64_t);

// A span, as an offset into its rank's arena or into its descriptor's payload.
struct Piece {
  uint64_t offset;
  uint64_t count;
};

// One rank's side of one collective. Its pieces and then its payload follow it in memory.
struct Descriptor {
  Signature signature;
  double scale;
  uint32_t input_count;
  uint32_t output_count;
  bool has_payload;

  Piece* pieces() { return reinterpret_cast<Piece*>(this + 1); }
  std::span<Piece> inputs() { return {pieces(), input_count}; }
  std::span<Piece> outputs() { return {pieces() + input_count, output_count}; }
  std::byte* payload() {
    const size_t used = sizeof(*this) + (input_count + output_count) * sizeof(Piece);
    return reinterpret_cast<std::byte*>(this) + round_up(used, kCacheLine);
  }
};

struct alignas(kCacheLine) RankSlot {
  std::atomic<uint64_t> barriers;  // How many this rank has arrived at.
  std::atomic<int32_t> core;       // On which it arrived at the last.
  std::atomic<int32_t> device;     // Physical id plus one; 0 until the rank is bound.
  // Plus one; 0 unless a collective of this rank is on the network in that direction.
  std::atomic<int32_t> sends_to_node, receives_from_node;
};

// Transfers from one rank to another, one at a time.
struct alignas(kCacheLine) Channel {
  std::atomic<uint64_t> posted;
  std::atomic<uint64_t> taken;
  FutexCondition condition;
  Signature signature;
  uint64_t offset;
};

// A part of what another node sent, which the leader has put in a frame for its node's ranks.
struct alignas(kCacheLine) Delivery {
  uint64_t begin;  // Elements of that node's sequence that came before.
  uint64_t count;
  uint64_t offset;  // Of the data in the frame.
  int32_t node;
  bool is_last;
  alignas(kCacheLine) std::byte frame[kFrameCapacity];
};

struct alignas(kCacheLine) ControlHeader {
  enum State : uint32_t { kHealthy, kFailing, kFailed };

  alignas(kCacheLine) FutexCondition barriers;
  alignas(kCacheLine) std::atomic<uint32_t> state;
  alignas(kCacheLine) YieldBackoff yields;
  CoreBalancer cores;
  Code failure_code;
  char failure_text[2048];
  Delivery deliveries[2];  // Used in turn: one is filled while the other is read.
};

class ControlBlock {
 public:
  // For a node that holds `slots` of the group's `size` ranks.
  ControlBlock(size_t slots, size_t size)
      : slots_(slots),
        descriptor_bytes_(round_up(sizeof(Descriptor) + 2 * size * sizeof(Piece), kCacheLine) +
                          kPayloadBytes),
        channels_(sizeof(ControlHeader) + slots * sizeof(RankSlot)),
        descriptors_(channels_ + slots * slots * sizeof(Channel)) {}

  size_t bytes() const { return descriptors_ + 2 * slots_ * descriptor_bytes_; }
  void attach(std::shared_ptr<const Mapping> mapping) { mapping_ = std::move(mapping); }

  ControlHeader& header() const { return at<ControlHeader>(0); }
  RankSlot& slot(int slot) const {
    return at<RankSlot>(sizeof(ControlHeader) + slot * sizeof(RankSlot));
  }
  Channel& channel(int from, int to) const {
    return at<Channel>(channels_ + (from * slots_ + to) * sizeof(Channel));
  }
  // A rank has two, used in turn. Once it has passed a barrier of one collective, every peer has
  // finished reading its descriptor for the one before.
  Descriptor& descriptor(int slot, uint64_t collective) const {
    return at<Descriptor>(descriptors_ + (2 * slot + collective % 2) * descriptor_bytes_);
  }

 private:
  template <typename T>
  T& at(size_t offset) const {
    return *reinterpret_cast<T*>(mapping_->data() + offset);
  }

  size_t slots_;
  size_t descriptor_bytes_;
  size_t channels_;
  size_t descriptors_;
  std::shared_ptr<const Mapping> mapping_;
};

}  // namespace npu::host
