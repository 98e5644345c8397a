#pragma once

#include "distributed/diagnosis/snapshot.h"

namespace npu::diagnosis {

// Whether one rank's own timings leave room for a straggler among its peers.
bool is_kept_waiting(const Membership& group);

}  // namespace npu::diagnosis
