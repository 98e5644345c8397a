// Operations of a group as a step of a graph. Each replay submits them like any others, so they are
// numbered, recorded and watched then, and not at the capture.
#pragma once

#include "distributed/backend/group_handle.h"

namespace npu::hccl {

// As Submitter::submit, unless the current stream is being captured.
c10::intrusive_ptr<Work> submit_or_capture(const std::shared_ptr<GroupHandle>& group,
                                           std::span<Request> requests,
                                           const Submitter::SubmitOptions& options);

}  // namespace npu::hccl
