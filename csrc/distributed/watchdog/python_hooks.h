// What the bindings supply. A C++ program has none of it.
#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/progress/op_record.h"
#include "util/files.h"

namespace npu::watchdog {

// Where a rank reports: a board that has a monitor.
struct Placement {
  Path board;  // Empty if the rank has to do without.
  std::vector<int> job_ranks;
  bool is_shared = false;  // The job began with another backend's group, and ends with that.
};

struct PythonHooks {
  // Called on the thread that makes an operation.
  hccl::CallSite (*call_site)() = nullptr;
  // Blocks until all members have come, and reports those that do not.
  std::function<Placement(const c10::intrusive_ptr<c10d::Store>& store,
                          const hccl::GroupIdentity& group, bool is_default_group,
                          std::chrono::milliseconds timeout)>
      join_job;
};

PythonHooks& python_hooks();
// Of the calling thread; empty without Python.
hccl::CallSite call_site();

}  // namespace npu::watchdog
