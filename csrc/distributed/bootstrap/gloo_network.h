// The host driver's network between nodes, on PyTorch's Gloo backend.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/bootstrap/authenticated_store.h"
#include "driver/api/communicator.h"

namespace npu::hccl {

// PyTorch does not ship Gloo's headers, so the backend is built elsewhere and handed in.
using GlooFactory = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
    std::chrono::milliseconds timeout, bool is_one_host)>;

// Once, before any group is made.
void set_gloo_factory(GlooFactory factory);

// Gloo has no login. So this closes its port once all are connected, and has every peer prove that
// it knows the store's secret before any data moves. The store must be a fresh one.
c10::intrusive_ptr<c10d::Backend> connect_gloo_backend(
    const c10::intrusive_ptr<AuthenticatedStore>& store, int rank, int size,
    std::chrono::milliseconds timeout, bool is_one_host);
std::shared_ptr<driver::Network> connect_gloo(const c10::intrusive_ptr<AuthenticatedStore>& store,
                                              int rank, int size, std::chrono::milliseconds timeout,
                                              bool is_one_host);

}  // namespace npu::hccl
