// One of HCCL's communicators. The caller holds the device's HCCL mutex to create it.
#pragma once

#include "driver/cann/device.h"
#include "driver/cann/hccl.h"
#include "driver/communicator.h"

namespace npu::cann {

// Throws if this HCCL lacks a setting that was given.
HcclConfig make_config(const driver::Config& given);

class Link {
 public:
  // These block until all members have called them, for up to HCCL_CONNECT_TIMEOUT.
  Link(Device& device, const RootInfo& root, int rank, int size, const HcclConfig& config);
  Link(Device& device, const std::string& rank_table, int rank, HcclConfig config);
  // A part of a world that was made from a rank table, which it keeps alive.
  Link(std::shared_ptr<Link> world, const std::vector<int>& global_ranks, int rank, uint64_t id,
       HcclConfig config);
  Link(const Link&) = delete;
  ~Link() { destroy(); }

  Handle handle() const { return handle_.load(); }
  // From any thread. It also frees a call that is stuck connecting.
  void destroy();

 private:
  Device& device_;
  const std::shared_ptr<Link> world_;
  std::atomic<Handle> handle_{nullptr};
};

}  // namespace npu::cann
