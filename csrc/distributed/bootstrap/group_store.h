#pragma once

#include "distributed/bootstrap/authenticated_store.h"
#include "driver/api/communicator.h"
#include "driver/api/group_barrier.h"

namespace npu::hccl {

// A driver's store, in a part of the job's store that is the group's alone.
//
// A member may wait at a counter for minutes, and a stranger may delete it or put back an older
// value. Whoever notices starts a new count, to which each member adds its share again, once.
class GroupStore final : public driver::KeyValueStore, public driver::GroupBarrier {
 public:
  GroupStore(c10::intrusive_ptr<AuthenticatedStore> store, std::string name, int rank, int size)
      : store_(std::move(store)), name_(std::move(name)), rank_(rank), size_(size) {}

  std::string name() const override { return name_; }
  int64_t add(const std::string& key, int64_t amount) override;
  void post(const std::string& key, const std::string& text) override { store_->set(key, text); }
  std::string read(const std::string& key) override { return store_->look_up(key).value_or(""); }
  void remove(const std::string& key) override;
  int64_t barrier(const std::string& key, int64_t vote,
                  const std::function<void()>& check) override;

 private:
  // This member's part in a counter.
  struct Share {
    struct InCount {
      int64_t added = 0;
      int64_t writes_seen = 0;
    };
    int64_t total = 0;
    std::map<std::string, InCount> counts;  // By their tokens.
  };

  const c10::intrusive_ptr<AuthenticatedStore> store_;
  const std::string name_;
  const int rank_, size_;
  std::mutex mutex_;  // Held for a whole add() or remove().
  std::map<std::string, Share> shares_;
};

}  // namespace npu::hccl
