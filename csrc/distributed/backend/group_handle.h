// A group's current Submitter, and what it takes to make the next. So a group is rebuilt behind the
// objects that DDP, FSDP2 and meshes hold, while old work objects keep the old one's error.
//
// Safe to use from any thread.
#pragma once

#include "distributed/backend/submitter.h"

namespace npu::hccl {

class GroupHandle {
 public:
  // Blocks until all members have called it.
  static std::shared_ptr<GroupHandle> create(c10::intrusive_ptr<c10d::Store> store,
                                             GroupIdentity group,
                                             c10::intrusive_ptr<Options> options);

  // As it is, working or not.
  std::shared_ptr<Submitter> current() const;
  // For an operation. After disconnect(), this first meets the other members again.
  std::shared_ptr<Submitter> ready();

  // Leaves the group until its next use.
  void disconnect(const std::string& reason);
  // Leaves the group and meets all members again. The default group owns the watchdog, so it takes
  // the other groups along; and while it does not work, they wait for it or for their next use.
  void rebuild();
  // For good. The caller ends the submitter that this returns.
  std::shared_ptr<Submitter> retire();

 private:
  GroupHandle(c10::intrusive_ptr<c10d::Store> store, GroupIdentity group,
              c10::intrusive_ptr<Options> options);

  bool is_default() const { return options_->global_ranks_in_group.empty(); }
  bool is_retired() const;
  std::vector<std::shared_ptr<GroupHandle>> followers();
  void reconnect();

  const GroupIdentity group_;
  const c10::intrusive_ptr<Options> options_;
  std::weak_ptr<GroupHandle> default_group_;  // Set at creation.
  std::atomic<bool> is_disconnected_{false};
  std::timed_mutex reconnect_mutex_;  // Held for a whole rendezvous.

  mutable std::mutex mutex_;  // Guards the rest.
  // Null once retired, since a store's server must be able to go with its job.
  c10::intrusive_ptr<c10d::Store> store_;
  std::shared_ptr<Submitter> submitter_;
  std::vector<std::weak_ptr<GroupHandle>> followers_;  // Of a default group, oldest first.
};

}  // namespace npu::hccl
