// The `hccl` backend for C++.
#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "torch_npu.h"

namespace torch_npu {

// The group of all ranks of a job, with its watchdog. Every rank calls it after init_npu(), and it
// blocks until all have. Without Python, the host driver's ranks must be on one node.
c10::intrusive_ptr<c10d::Backend> create_hccl_group(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    std::chrono::milliseconds timeout = std::chrono::minutes(30));

}  // namespace torch_npu
