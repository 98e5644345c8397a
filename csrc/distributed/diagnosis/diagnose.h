#pragma once

#include "distributed/diagnosis/snapshot.h"

namespace npu::diagnosis {

// A pure function: the live watchdog and `torch-npu explain` both call it. It ends a job at once
// only on proof. Throws npu::Error if the snapshot is malformed.
Verdict diagnose(const Snapshot& snapshot);

bool is_known_kind(std::string_view kind);

}  // namespace npu::diagnosis
