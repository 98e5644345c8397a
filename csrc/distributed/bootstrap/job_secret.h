// The secret with which a job's ranks sign what they put in its store.
#pragma once

#include "distributed/bootstrap/authenticated_store.h"

namespace npu::hccl {

// TORCH_NPU_JOB_SECRET. Without that, the ranks of a torchrun job with one node
// share a random secret through a private file, and any other job has the empty one.
std::string job_secret(const c10::intrusive_ptr<c10d::Store>& store);
c10::intrusive_ptr<AuthenticatedStore> with_job_secret(c10::intrusive_ptr<c10d::Store> store);

}  // namespace npu::hccl
