// The watchdogs of this process. There is one, unless groups are made outside any default group.
#pragma once

#include "distributed/watchdog/watchdog.h"

namespace npu::watchdog {

// A group's place in a watched job. Empty if the watchdog is off or could not start.
struct Enrolment {
  std::shared_ptr<Watchdog> watchdog;
  bool is_founder = false;  // Then the group starts the watchdog, and closes it.
};

// Founding a job blocks until all members have come, and reports those that do not.
Enrolment enrol(const hccl::GroupIdentity& group, bool is_default_group, hccl::Rendezvous& meeting,
                const c10::intrusive_ptr<c10d::Store>& store);

// The newest job's. Throws if there is none.
std::shared_ptr<Watchdog> current_watchdog();
void set_process_ending(const std::string& ending, const std::string& detail);

}  // namespace npu::watchdog
