// How a C++ program's ranks get a board and a monitor. With Python, torch_npu_watchdog.rank does
// it.
#pragma once

#include "distributed/bootstrap/rendezvous.h"
#include "distributed/watchdog/python_hooks.h"

namespace npu::watchdog {

// Blocks until all members have come. The node's first rank starts the monitor.
Placement start_job(const hccl::GroupIdentity& group, hccl::Rendezvous& rendezvous);

}  // namespace npu::watchdog
