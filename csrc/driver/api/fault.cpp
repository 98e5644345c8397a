#include "driver/api/fault.h"

#include <algorithm>

namespace npu::driver {

void Fault::set(const Error& error, const void* owner) {
  std::lock_guard lock(mutex_);
  // A failure that follows a reported one is its consequence, not news.
  entries_.push_back({error, owner, !entries_.empty() && entries_.front().reported});
  is_set_ = true;
}

void Fault::retire(const void* owner) {
  std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    if (entry.owner == owner) entry.owner = nullptr;
  }
  drop_settled();
}

void Fault::withdraw(const void* owner) {
  {
    std::lock_guard lock(mutex_);
    if (std::ranges::count(entries_, owner, &Entry::owner) == 0) return;
    for (Entry& entry : entries_) entry.reported = true;
  }
  retire(owner);
}

void Fault::supersede(const Error& error, const void* owner) {
  std::lock_guard lock(mutex_);
  entries_.insert(entries_.begin(), {error, owner});
  is_set_ = true;
}

void Fault::clear() {
  poll();
  std::lock_guard lock(mutex_);
  entries_.clear();
  is_set_ = false;
}

std::optional<Error> Fault::peek() const {
  poll();
  if (!is_set_.load()) return std::nullopt;
  std::lock_guard lock(mutex_);
  for (const Entry& entry : entries_) {
    if (entry.owner != nullptr) return entry.error;
  }
  return std::nullopt;
}

void Fault::report() {
  std::lock_guard lock(mutex_);
  if (entries_.empty()) return;
  const Error oldest = entries_.front().error;
  for (Entry& entry : entries_) entry.reported = true;
  drop_settled();
  throw oldest;
}

void Fault::drop_settled() {
  std::erase_if(entries_, [](const Entry& entry) { return entry.reported && !entry.owner; });
  is_set_ = !entries_.empty();
}

}  // namespace npu::driver
