// Clones of a store, for waits that must not hold up its other users.
//
// A TCPStore's server looks up the name of each new client, one after another. So the clones of one
// are kept for the next wait, as long as anybody holds this object. Safe to use from any thread.
#pragma once

#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace npu::hccl {

class SpareConnections {
 public:
  using Store = c10::intrusive_ptr<c10d::Store>;

  // Those of the TCPStore beneath all prefixes. Null for another kind of store.
  static std::shared_ptr<SpareConnections> of(const Store& store);
  explicit SpareConnections(Store root) : root_(std::move(root)) {}

  // Null if none is idle.
  Store take();
  void give_back(Store clone);

 private:
  const Store root_;  // So that no other store gets its address.
  std::mutex mutex_;
  std::vector<Store> idle_;
};

c10::intrusive_ptr<c10d::Store> without_prefixes(const c10::intrusive_ptr<c10d::Store>& store);

}  // namespace npu::hccl
