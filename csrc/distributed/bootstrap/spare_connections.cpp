#include "distributed/bootstrap/spare_connections.h"

#include <map>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

namespace npu::hccl {

c10::intrusive_ptr<c10d::Store> without_prefixes(const c10::intrusive_ptr<c10d::Store>& store) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  return prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store;
}

std::shared_ptr<SpareConnections> SpareConnections::of(const Store& store) {
  const Store root = without_prefixes(store);
  if (dynamic_cast<c10d::TCPStore*>(root.get()) == nullptr) return nullptr;
  static std::mutex mutex;
  static auto& all = *new std::map<c10d::Store*, std::weak_ptr<SpareConnections>>;
  const std::lock_guard lock(mutex);
  if (auto known = all[root.get()].lock()) return known;
  std::erase_if(all, [](const auto& entry) { return entry.second.expired(); });
  const auto made = std::make_shared<SpareConnections>(root);
  all[root.get()] = made;
  return made;
}

SpareConnections::Store SpareConnections::take() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) return nullptr;
  Store clone = std::move(idle_.back());
  idle_.pop_back();
  return clone;
}

void SpareConnections::give_back(Store clone) {
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(clone));
}

}  // namespace npu::hccl
