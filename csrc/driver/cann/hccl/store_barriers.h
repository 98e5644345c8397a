// Where a group's members wait for each other on the store. HCCL gives up connecting after a limit
// of its own, and cannot be interrupted meanwhile, so they meet before any call that connects.
//
// Only the thread that connects may meet. Any thread may cancel or poll. A wait lasts until the
// group is cancelled, as it is at the operation's deadline, and then throws.
#pragma once

#include <atomic>
#include <mutex>

#include "driver/api/communicator.h"

namespace npu::cann {

// The device's HCCL mutex.
using HcclLock = std::unique_lock<std::timed_mutex>;

class StoreBarriers {
 public:
  StoreBarriers(std::shared_ptr<driver::KeyValueStore> store, std::string group, int rank)
      : store_(std::move(store)), group_(std::move(group)), rank_(rank) {}

  // Returns the sum of the members' votes. The same members must go on to lock_together or
  // last_barrier, which remove the key.
  int64_t barrier(const std::string& key, int size, int64_t vote = 0);
  int64_t last_barrier(const std::string& key, int size, int64_t vote);
  // The text of the one member that gives any. That member removes the key once all have read it.
  std::string broadcast(const std::string& key, int size, const std::string& text);
  // For a call that waits for the other members, who must all be on their way here.
  HcclLock lock_together(std::timed_mutex& mutex, const std::string& key, int size);
  // Calls `connect` for each peer, when that peer does so for this rank. It must lock_together.
  void pair_up(std::vector<int> peers, const std::function<void(int peer)>& connect);

  void poll(const std::function<bool()>& is_done) const;
  void cancel() { is_cancelled_ = true; }
  bool is_cancelled() const { return is_cancelled_; }
  void check_not_cancelled() const;

 private:
  void leave(const std::string& key, int size);
  std::string pair_key(int peer) const;
  int choose_peer(const std::vector<int>& peers);

  const std::shared_ptr<driver::KeyValueStore> store_;
  const std::string group_;
  const int rank_;
  std::atomic<bool> is_cancelled_{false};
  std::vector<std::string> used_keys_;  // Since the last leave().
};

}  // namespace npu::cann
