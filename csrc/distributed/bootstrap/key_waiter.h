// Waits for keys without asking the store again and again, in slices that cost the store nothing.
//
// Store::wait cannot be interrupted and holds up its connection's other users, and a TCPStore logs
// each timeout and then searches all of its waiters. So the thread `hccl-store-wait` blocks on a
// clone of the store, and is released early by giving the keys an empty value for a moment.
// What is left to polling: a few ranks, for which a new connection would cost more; a store that
// cannot be cloned; and a key that is there but of no use.
//
// For one thread at a time.
#pragma once

#include <thread>

#include "distributed/bootstrap/authenticated_store.h"
#include "distributed/bootstrap/spare_connections.h"

namespace npu::hccl {

class KeyWaiter {
 public:
  using Seconds = std::chrono::duration<double>;

  // For one of `size` ranks that wait.
  KeyWaiter(c10::intrusive_ptr<AuthenticatedStore> store, int size);
  KeyWaiter(const KeyWaiter&) = delete;
  ~KeyWaiter();

  // Begins to wait for all of these, in place of the earlier ones.
  void expect(std::vector<std::string> keys);
  // Blocks for at most `slice`. True if it is time to look for the keys.
  bool await(Seconds slice);
  // Whether the store has said that they are there.
  bool has_seen_keys() const { return has_seen_keys_; }

 private:
  struct Shared;
  using Clock = std::chrono::steady_clock;

  void start();
  void release_thread();

  const c10::intrusive_ptr<AuthenticatedStore> store_;
  const int size_;
  const std::shared_ptr<SpareConnections> spares_;
  const std::shared_ptr<Shared> shared_;
  std::thread thread_;
  bool is_polling_ = true;
  bool has_seen_keys_ = false;
  Clock::time_point expected_at_, looked_at_;
};

}  // namespace npu::hccl
