// Stands in for a driver that cannot start, so that the first use of a device can say why.
#pragma once

#include "driver/api/driver.h"

namespace npu::driver {

class AbsentDriver final : public Driver {
 public:
  explicit AbsentDriver(std::string reason) : reason_(std::move(reason)) {}

  std::string name() const override { throw refusal(); }
  Inventory inventory() const override { return {0, reason_}; }
  std::unique_ptr<Device> open(int) override { throw refusal(); }
  void* allocate_pinned(size_t) override { throw refusal(); }
  void free_pinned(void*) override { throw refusal(); }
  void register_pinned(void*, size_t) override { throw refusal(); }
  void unregister_pinned(void*) override { throw refusal(); }
  std::unique_ptr<Communicator> create_communicator(const GroupSpec&) override { throw refusal(); }

 private:
  Error refusal() const { return framework_error(Code::kUnavailable, reason_); }

  const std::string reason_;
};

}  // namespace npu::driver
