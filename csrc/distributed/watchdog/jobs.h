// The watchdogs of this process. There is one, unless groups are made outside any default group.
#pragma once

#include "distributed/bootstrap/rendezvous.h"
#include "distributed/watchdog/watchdog.h"

namespace npu::watchdog {

// A group's place in a watched job. Empty if the watchdog is off or could not start.
struct Registration {
  std::shared_ptr<Watchdog> watchdog;
  bool owns_watchdog = false;  // Then the group closes the watchdog.
};

// Founding a job blocks until all members have come.
Registration register_group(const hccl::GroupIdentity& group, bool is_default_group,
                            hccl::Rendezvous& rendezvous,
                            const c10::intrusive_ptr<c10d::Store>& store,
                            std::chrono::milliseconds timeout);

// Ends this process's part in the jobs that began with another backend's group.
void close_shared_jobs();
// Brings the boards up to date.
void publish_all_jobs();
void set_process_ending(const std::string& ending, const std::string& detail);

}  // namespace npu::watchdog
