#include "distributed/bootstrap/spare_connections.h"

#include <map>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "distributed/bootstrap/authenticated_store.h"

namespace npu::hccl {

class SpareConnections::Borrowed final : public c10d::PrefixStore {
 public:
  Borrowed(std::string prefix, const std::shared_ptr<SpareConnections>& owner)
      : PrefixStore(std::move(prefix), owner->take()), owner_(owner) {}

  ~Borrowed() override {
    const auto owner = owner_.lock();
    if (!owner || std::uncaught_exceptions() > 0) return;  // Then the connection may be broken.
    const std::lock_guard lock(owner->mutex_);
    owner->idle_.push_back(getUnderlyingStore());
  }

 private:
  const std::weak_ptr<SpareConnections> owner_;
};

std::shared_ptr<SpareConnections> SpareConnections::of(const Store& store) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  const Store root = prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store;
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

SpareConnections::Store SpareConnections::clone(const Store& store) {
  const auto spares = of(store);
  std::string prefix = full_prefix(store);
  if (!spares || prefix.empty()) return store->clone();
  prefix.pop_back();  // The slash, which a PrefixStore adds.
  return c10::make_intrusive<Borrowed>(std::move(prefix), spares);
}

bool SpareConnections::has_any() const {
  const std::lock_guard lock(mutex_);
  return !idle_.empty();
}

SpareConnections::Store SpareConnections::take() {
  if (const std::lock_guard lock(mutex_); !idle_.empty()) {
    Store spare = std::move(idle_.back());
    idle_.pop_back();
    return spare;
  }
  return root_->clone();
}

}  // namespace npu::hccl
