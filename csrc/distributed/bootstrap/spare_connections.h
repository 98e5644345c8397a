// Clones of a store, for waits that must not hold up its other users.
//
// A TCPStore's server looks up the name of each client that comes, and searches all of its waiters
// for each that goes. So the clones of one are kept for the next wait, as long as anybody holds
// this object. Safe to use from any thread.
#pragma once

#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace npu::hccl {

class SpareConnections {
 public:
  using Store = c10::intrusive_ptr<c10d::Store>;

  // Those of the TCPStore beneath all prefixes. Null for another kind of store.
  static std::shared_ptr<SpareConnections> of(const Store& store);
  // As store->clone(), but on a spare connection if there is one, which is spare again afterwards.
  static Store clone(const Store& store);

  explicit SpareConnections(Store root) : root_(std::move(root)) {}
  bool has_any() const;

 private:
  class Borrowed;

  Store take();

  const Store root_;
  mutable std::mutex mutex_;
  std::vector<Store> idle_;
};

}  // namespace npu::hccl
