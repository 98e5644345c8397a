#include "distributed/backend/group_handle.h"

#include <ranges>

#include "core/runtime/errors.h"
#include "core/runtime/wait.h"

namespace npu::hccl {
namespace {

// On a card, even a blocking call of a healthy group is still queued when it returns.
constexpr auto kFinishTime = std::chrono::seconds(2);
constexpr const char* kRebuilt = "it is being rebuilt";

std::shared_ptr<GroupHandle> latest_default_group(const std::shared_ptr<GroupHandle>& made) {
  static std::mutex mutex;
  static auto& latest = *new std::weak_ptr<GroupHandle>;
  const std::lock_guard lock(mutex);
  if (made) latest = made;
  return latest.lock();
}

}  // namespace

std::shared_ptr<GroupHandle> GroupHandle::create(c10::intrusive_ptr<c10d::Store> store,
                                                 GroupIdentity group,
                                                 c10::intrusive_ptr<Options> options) {
  std::shared_ptr<GroupHandle> handle(
      new GroupHandle(std::move(store), std::move(group), std::move(options)));
  const auto leader = latest_default_group(handle->is_default() ? handle : nullptr);
  if (!leader || leader == handle || leader->is_retired()) return handle;
  handle->default_group_ = leader;
  const std::lock_guard lock(leader->mutex_);
  std::erase_if(leader->followers_, [](const auto& follower) { return follower.expired(); });
  leader->followers_.push_back(handle);
  return handle;
}

GroupHandle::GroupHandle(c10::intrusive_ptr<c10d::Store> store, GroupIdentity group,
                         c10::intrusive_ptr<Options> options)
    : group_(std::move(group)),
      options_(std::move(options)),
      store_(std::move(store)),
      submitter_(Submitter::create(store_, group_, *options_)) {}

std::shared_ptr<Submitter> GroupHandle::current() const {
  if (in_bad_fork()) return submitter_;  // The mutex may have been held at the fork.
  const std::lock_guard lock(mutex_);
  return submitter_;
}

std::shared_ptr<Submitter> GroupHandle::ready() {
  if (is_disconnected_) reconnect();
  return current();
}

void GroupHandle::disconnect(const std::string& reason) {
  check_not_forked();
  const auto old = current();
  old->let_finish(kFinishTime);
  old->abort(reason);
  is_disconnected_ = true;
}

void GroupHandle::rebuild() {
  check_not_forked();
  if (is_retired()) {
    raise(dist_error(Code::kParam, "Group '", group_.name,
                     "' has been destroyed, and cannot be rebuilt. Create a new one."));
  }
  const auto others = followers();
  for (const auto& follower : others | std::views::reverse) follower->disconnect(kRebuilt);
  disconnect(kRebuilt);
  if (const auto leader = default_group_.lock(); leader && !leader->is_retired()) {
    if (leader->current()->is_closed() || leader->current()->failure()) return;
  }
  reconnect();
}

void GroupHandle::reconnect() {
  check_not_forked();
  std::unique_lock rendezvous(reconnect_mutex_, std::defer_lock);
  wait_until([&](driver::Timeout slice) { return rendezvous.try_lock_for(slice); });
  std::unique_lock lock(mutex_);
  const auto store = store_;
  const auto device = submitter_->device();
  lock.unlock();
  if (!is_disconnected_ || !store) return;

  const auto others = followers();
  for (const auto& follower : others | std::views::reverse) follower->disconnect(kRebuilt);
  // Or the new group would fail at once, and take the other ranks' with it.
  if (device) check_fault(*device);
  auto fresh = Submitter::create(store, group_, *options_);
  if (device) fresh->bind(*device);
  lock.lock();
  if (store_) submitter_.swap(fresh);
  is_disconnected_ = false;
  lock.unlock();
  fresh->abort("it was destroyed");  // Nothing to do, unless the group was retired meanwhile.
  // In the order of their creation, in which their members have met before.
  for (const auto& follower : others) follower->reconnect();
}

std::vector<std::shared_ptr<GroupHandle>> GroupHandle::followers() {
  std::vector<std::shared_ptr<GroupHandle>> living;
  const std::lock_guard lock(mutex_);
  for (const auto& entry : followers_) {
    if (auto handle = entry.lock(); handle && !handle->is_retired())
      living.push_back(std::move(handle));
  }
  return living;
}

std::shared_ptr<Submitter> GroupHandle::retire() {
  if (in_bad_fork()) return submitter_;
  c10::intrusive_ptr<c10d::Store> store;  // One written in Python takes the GIL as it goes.
  const std::lock_guard lock(mutex_);
  store.swap(store_);
  return submitter_;
}

bool GroupHandle::is_retired() const {
  const std::lock_guard lock(mutex_);
  return !store_;
}

}  // namespace npu::hccl
