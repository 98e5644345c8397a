// One rank's membership of a group: its links to the peers, the barriers of its node, and the
// group's first failure. The communicator and its unfinished tasks share it.
#pragma once

#include <mutex>

#include "driver/api/communicator.h"
#include "driver/host/collectives/control_block.h"
#include "driver/host/collectives/peer_socket.h"
#include "driver/host/collectives/spin_wait.h"
#include "driver/host/collectives/topology.h"
#include "driver/host/runtime/device.h"

namespace npu::host {

class Group {
 public:
  // What this rank's transfer with one peer, in one direction, is doing.
  enum class P2pState : uint8_t { kIdle, kWaiting, kLost };

  // Blocks until the members have found each other.
  static std::shared_ptr<Group> join(const driver::GroupSpec& spec);
  Group(const driver::GroupSpec& spec, Topology topology);

  const Topology& topology() const { return topology_; }
  const ControlBlock& control() const { return control_; }
  driver::Network& network() const { return *network_; }
  std::atomic<P2pState>& p2p_state(driver::Kind kind, int peer) {
    return p2p_states_[2 * peer + (kind == driver::Kind::kRecv)];
  }

  // For messages, which speak of global ranks.
  const std::string& name() const { return name_; }
  const std::vector<int>& global_ranks() const { return global_ranks_; }
  std::string name_ranks(std::vector<int> ranks) const;

  void bind(Device& device);
  Device& device() const { return *device_; }
  // Before first posting for a local rank, which must then call memory_of(): the kernel limits how
  // many descriptors a user has in flight.
  void share_memory_with(int rank);
  // Bytes in the arena of a local rank that has posted them.
  const std::byte* memory_of(int rank, uint64_t offset, uint64_t bytes);
  // Throws if two bound local ranks use one device.
  void check_devices_differ(int rank, int other) const;
  bool is_gone(int local_rank) const;

  // The barrier of the node's ranks. Arriving confirms what this rank has read
  // from its peers so far, so it throws if one of them may have left early.
  void arrive();
  // False if `pause` came first. The peers are known to be moving so many bytes before they arrive.
  bool await_barrier(Deadline pause, size_t bytes = 0);
  // Waits on a condition of the control block. Throws when the group fails or closes.
  template <typename Condition>
  bool await(FutexCondition& condition, Condition holds, Deadline pause, Clock::duration work = {});

  // Throws if the group has failed or closed.
  void check() {
    if (has_ended()) throw_ending();
  }
  bool is_closed() const { return closed_.load(); }
  std::optional<Error> failure();
  void fail(const Error& error);
  void close();

  // Used only by the running collective, and collectives run one at a time.
  struct CollectiveState {
    uint64_t started = 0;
    std::vector<std::byte> outgoing_frame;
    std::vector<std::byte> partial_result;
  } collectives;

 private:
  struct LocalPeer {
    PeerSocket socket;
    std::once_flag shared, mapped;
    std::shared_ptr<const Mapping> arena;
  };

  void connect_node(const PeerListener& listener, const std::vector<std::string>& addresses,
                    Deadline deadline);
  bool has_ended() const {
    return control_.header().state.load() != ControlHeader::kHealthy || ended_here_.load();
  }
  [[noreturn]] void throw_ending();
  void balance_cores();
  void wake_waiters();

  const std::string name_;
  const std::vector<int> global_ranks_;
  const Topology topology_;
  bool outnumbers_cores_ = false;
  ControlBlock control_;
  std::vector<LocalPeer> local_peers_;  // By slot.
  std::vector<std::atomic<P2pState>> p2p_states_;
  std::shared_ptr<driver::Network> network_;  // Null if the group has one node.

  std::mutex mutex_;  // Guards the two below against fail() and close().
  Device* device_ = nullptr;
  std::optional<Error> failure_;
  std::atomic<bool> ended_here_{false};
  std::atomic<bool> closed_{false};
};

template <typename Condition>
bool Group::await(FutexCondition& condition, Condition holds, Deadline pause,
                  Clock::duration work) {
  const auto holds_or_ended = [&] { return holds() || has_ended(); };
  for (SpinWait moment(control_.header().yields, work, pause);
       !holds_or_ended() && moment.spin();) {
  }
  if (!condition.wait(holds_or_ended, pause)) return false;
  if (!holds()) throw_ending();
  return true;
}

}  // namespace npu::host
