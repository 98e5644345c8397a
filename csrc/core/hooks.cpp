// What ATen asks of an accelerator.
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "core/generator.h"
#include "core/memory/pinned_memory.h"
#include "core/memory/storage.h"
#include "core/registration.h"

namespace npu {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return deviceCount() > 0; }
  DeviceIndex deviceCount() const override {
    return c10::impl::getDeviceGuardImpl(kNpu)->deviceCount();
  }
  void init() const override { initialize(); }
  bool hasPrimaryContext(DeviceIndex index) const override { return is_open(index); }

  DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(DeviceIndex index) const override { select_device(index); }
  DeviceIndex exchangeDevice(DeviceIndex index) const override {
    return exchange_device(checked_index(index));
  }
  DeviceIndex maybeExchangeDevice(DeviceIndex index) const override {
    return exchangeDevice(index);
  }

  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(checked_index(index));
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return create_generator(checked_index(index));
  }

  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(*storage.unsafeGetStorageImpl(), bytes);
  }
};

}  // namespace

void register_hooks() {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace npu
