// The communication half of the seam.
//
// A driver moves data and reports what it sees. Deadlines, and the decision that a missing peer
// is a failure, belong to the layer above, which ends a stuck operation with fail().
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "driver/api/operation.h"
#include "driver/api/runtime.h"

namespace npu::driver {

// Bytes between ranks on different nodes, for a driver without a network of its own.
class Network {
 public:
  struct Message {
    int peer;
    int channel;  // Messages of one peer and channel arrive in order.
    void* data;
    size_t bytes;  // To receive: at least the size of what is sent.
  };
  using Messages = std::vector<Message>;

  virtual ~Network() = default;
  // Blocks until all have ended. Throws when a connection is lost or close() is called.
  virtual void exchange(const Messages& sends, const Messages& receives) = 0;
  // From any thread. Peers see their connections drop.
  virtual void close() = 0;
};

// Notes that the members of a group share, for a driver that connects late. Any thread may call
// these. None waits for another member.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;
  // Random, and the same for all members.
  virtual std::string name() const = 0;
  // Returns the sum so far.
  virtual int64_t add(const std::string& key, int64_t amount) = 0;
  virtual void post(const std::string& key, const std::string& text) = 0;
  // Empty until it has been posted.
  virtual std::string read(const std::string& key) = 0;
  // Only once no member will use the key again.
  virtual void remove(const std::string& key) = 0;
};

// Tuning that users pass through to the vendor's library, by the vendor's names.
using Config = std::map<std::string, std::variant<int64_t, double, std::string>>;

struct GroupSpec {
  std::string name;
  int rank = 0;
  std::vector<int> global_ranks;  // Of each member; messages use these.
  bool is_world = false;          // Whether it is the default group.
  Config config;
  Timeout timeout{};  // For setting up.
  // Every member calls these in the same order. They block, with the group's deadline.
  std::function<std::vector<std::string>(const std::string& mine)> all_gather;
  std::function<std::shared_ptr<Network>(bool is_one_host)> connect_network;
  std::function<std::shared_ptr<KeyValueStore>()> open_store;
};

enum class Stage : uint8_t { kQueued, kRunning, kDone, kFailed };

// Follows one launch.
class LaunchStatus {
 public:
  virtual ~LaunchStatus() = default;
  virtual Stage stage() const = 0;
  // On the steady clock; zero until then. An operation can fail without having started.
  virtual Timeout started_at() const = 0;
  virtual Timeout ended_at() const = 0;
};

struct Launch {
  Operation operation;
  Stream* stream;
};

// Why an operation has not ended, as far as the driver can tell. Ranks are of the group.
struct PendingPeers {
  std::vector<int> awaited;  // Ranks whose part is missing.
  std::vector<int> gone;     // Those of them that have exited or closed the communicator.
};

// The caller serialises bind, launch and run_here, orders collectives one after another, and
// gives each peer and direction a stream of its own. The rest may be called from any thread.
class Communicator {
 public:
  virtual ~Communicator() = default;

  // Once, before the first launch.
  virtual void bind(Device& device) = 0;
  // Once bound. What a driver lacks is made up for above the seam.
  virtual bool can_reduce(const DType& dtype, Reduction reduction) const = 0;
  // Throws, with the reason, if the driver has any other objection to the operation.
  virtual void check(const Operation& /*operation*/) const {}
  // Whether it fails every collective about which the members disagree.
  virtual bool compares_operations() const { return true; }
  // Whether the spans of a list must follow each other in memory.
  virtual bool needs_packed_spans() const { return false; }

  // Enqueues operations as one unit, and returns a launch status for each.
  virtual std::vector<std::shared_ptr<LaunchStatus>> launch(std::span<const Launch> unit) = 0;
  // A driver that must first connect to the peers has not enqueued the unit yet. Until this is
  // true, the caller puts nothing behind it. It is also true once the group has failed or closed.
  [[nodiscard]] virtual bool finish_launch(Timeout /*timeout*/) { return true; }

  // Starts a collective on the calling thread, if the driver can and the stream is idle; null
  // otherwise. One that has not ended within a moment carries on as if it had been enqueued.
  virtual std::shared_ptr<LaunchStatus> run_here(const Launch& /*launch*/) { return nullptr; }

  // For the oldest unfinished collective, or the oldest such transfer with `peer`.
  virtual PendingPeers pending_peers(Kind kind, int peer) = 0;

  // The first error, whether it arose here or on a peer.
  virtual std::optional<Error> failure() = 0;
  // Ends all operations as failed, also on the peers if it can, and sets the device's Fault.
  virtual void fail(const Error& error) = 0;
  // Leaves the group. Unfinished operations end as failed, without a Fault.
  virtual void close() = 0;

  // What the vendor's library calls this communicator. It may be 0 until the first collective.
  virtual uintptr_t handle() const = 0;
  // As Device::test_cores, for the links between the members. All call it, after a collective.
  virtual TestResult test_links(MemoryRange /*workspace*/) { return TestResult::kNotRun; }
};

}  // namespace npu::driver
