// A group's HCCL communicators: one for its collectives, and one for each sender and receiver,
// because a communicator runs one operation at a time. Each is made when it is first needed.
#pragma once

#include <set>

#include "driver/cann/hccl/all_to_all_choice.h"
#include "driver/cann/hccl/calls.h"
#include "driver/cann/hccl/handshake.h"
#include "driver/cann/hccl/hccl_comm.h"
#include "driver/cann/hccl/store_barriers.h"

namespace npu::cann {

class HcclCommCache {
 public:
  HcclCommCache(Device& device, driver::GroupSpec spec,
                std::shared_ptr<driver::KeyValueStore> store,
                std::optional<std::string> rank_table);
  HcclCommCache(const HcclCommCache&) = delete;
  ~HcclCommCache();

  // Throws if the operation could not be checked or ordered as the user expects.
  void check(const driver::Operation& operation);
  // Before each launch.
  void follow_determinism();

  bool is_connected(const driver::Operation& operation);
  // These three block, on one thread at a time, and throw once it is cancelled.
  void connect_peers(const std::set<int>& peers);
  // If it must wait, it lets go of the lock meanwhile. The collective must be the next call.
  void connect_collective(const driver::Operation& operation, HcclLock& hccl_lock);
  // If this is the first all-to-all of its dtype.
  void vote_on_all_to_all(const driver::Operation& operation, HcclLock& hccl_lock);
  AllToAllChoice& all_to_all() { return all_to_all_; }
  HcclLock lock_hccl();
  // Blocks until the stream is idle. Throws once it is cancelled.
  void drain(Stream& stream) const;
  // Under the HCCL lock. It also puts HCCL in the mode that the operation was connected in.
  Endpoint endpoint_for(const driver::Operation& operation);
  // Of a connected transfer. Null where there are none.
  Handshake* handshake_for(const driver::Operation& transfer);
  // The one that all groups with this one's buffer name must use, if it has such a name.
  Stream* buffer_stream() const { return buffer_stream_.get(); }
  // Whether a call that may block would give up on a late peer. The members agree on this.
  bool gives_up_early() const { return gives_up_early_; }

  Handle handle();
  // What HCCL has noticed by itself, if it is free to be asked.
  std::optional<Error> error();
  // Of a send and its receive.
  std::optional<Error> mismatch();

  void cancel() { barriers_.cancel(); }
  // Frees a call that is stuck connecting, and leaves the communicators that are in another use.
  void try_destroy();
  void destroy();

 private:
  using Ends = std::pair<int, int>;  // Sender and receiver.
  static constexpr Ends kAll{-1, -1};

  Ends ends_of(const driver::Operation& operation) const;
  std::vector<std::shared_ptr<HcclComm>> all();
  HcclLock lock_hccl_together(const std::string& key, int size);
  void connect_route(const driver::Operation& operation);
  void make_comm(Ends ends);
  void try_make_comm(Ends ends);

  Device& device_;
  const driver::GroupSpec spec_;
  const std::shared_ptr<driver::KeyValueStore> store_;
  const std::optional<std::string> rank_table_;
  const HcclConfig config_, pair_config_;
  const bool has_handshakes_;
  const bool is_always_deterministic_;
  const char* const why_determinism_is_fixed_;
  const std::shared_ptr<Stream> buffer_stream_;
  void* const scratch_;
  StoreBarriers barriers_;
  AllToAllChoice all_to_all_;
  std::atomic<bool> is_deterministic_{false};
  std::atomic<bool> has_warned_{false};
  std::atomic<bool> gives_up_early_{false};
  bool would_give_up_early_ = false;  // On this rank. Only the thread that connects uses it.

  std::mutex mutex_;
  std::map<Ends, std::shared_ptr<HcclComm>> comms_;
  std::map<Ends, Handshake> handshakes_;
  std::set<std::pair<Route, bool>> routes_;  // Deterministic mode has algorithms of its own.
  std::set<int> peers_;
};

}  // namespace npu::cann
