// The thread that holds operations to their deadlines while their callers are busy or blocked.
//
// Threads: there is one per process, which never takes the GIL. It starts with the first group,
// ends after the last, and is joined by the next start or by finish_all_groups().
#pragma once

#include <memory>
#include <vector>

namespace npu::hccl {

class Submitter;

void enforce_deadlines(const std::shared_ptr<Submitter>& group);

// Oldest first.
std::vector<std::shared_ptr<Submitter>> open_groups();

// For the end of the process: shuts down or aborts the groups that are left.
void finish_all_groups(bool drain);

}  // namespace npu::hccl
