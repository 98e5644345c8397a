// One of HCCL's communicators. The caller holds the device's HCCL mutex to create it.
#pragma once

#include "driver/api/communicator.h"
#include "driver/cann/abi/hccl.h"
#include "driver/cann/runtime/device.h"

namespace npu::cann {

// Whether it needs a value for each setting, and keeps that for a communicator's life.
bool is_old_hccl();
// HCCL's own deadline will come after `timeout`. Throws if it lacks a setting that was given.
HcclConfig make_config(const driver::Config& given, driver::Timeout timeout);
// Whether the card waits for ever. HCCL's waits on the host then last only 5 s.
bool has_no_deadline(const HcclConfig& config);

class HcclComm {
 public:
  // These block until all members have called them, for up to HCCL_CONNECT_TIMEOUT.
  HcclComm(Device& device, const RootInfo& root, int rank, int size, const HcclConfig& config);
  HcclComm(Device& device, const std::string& rank_table, int rank, HcclConfig config);
  // A part of a world that was made from a rank table, which it keeps alive.
  HcclComm(std::shared_ptr<HcclComm> world, const std::vector<int>& global_ranks, int rank,
           uint64_t id, HcclConfig config);
  HcclComm(const HcclComm&) = delete;
  ~HcclComm();

  Handle handle() const { return handle_.load(); }
  // From any thread. It frees a call that is stuck connecting. False while the communicator is in
  // any other use.
  bool try_destroy();

 private:
  Device& device_;
  const std::shared_ptr<HcclComm> world_;
  std::atomic<Handle> handle_{nullptr};
};

}  // namespace npu::cann
