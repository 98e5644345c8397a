#include "driver/host/driver.h"

#include <cstdlib>

#include "driver/host/collectives/communicator.h"
#include "driver/host/faults/faults.h"
#include "driver/host/runtime/device.h"
#include "util/cgroup.h"
#include "util/settings.h"

namespace npu::host {
namespace {

constexpr int kDefaultDevices = 8;
constexpr uint64_t kLargestCapacity = uint64_t{2} << 40;

int installed_devices() {
  const auto installed = settings::integer("TORCH_NPU_HOST_DEVICES", 1, kMostDevices);
  return static_cast<int>(installed.value_or(kDefaultDevices));
}

settings::VisibleDevices visible_devices() {
  return settings::visible_devices(installed_devices());
}

class Driver final : public driver::Driver {
 public:
  explicit Driver(driver::OperatorControls* controls) : controls_(controls) {}

  std::string name() const override { return "host"; }
  driver::Inventory inventory() const override {
    const auto visible = visible_devices();
    return {static_cast<int>(visible.physical_ids.size()), visible.problem};
  }

  std::unique_ptr<driver::Device> open(int index) override {
    load_faults(installed_devices());
    const auto ids = visible_devices().physical_ids;
    if (index < 0 || index >= std::ssize(ids)) {
      throw framework_error(Code::kValue, "The host driver has no device ", index,
                            ". Set the device variables before the first use of a device.");
    }
    const auto capacity =
        settings::bytes("TORCH_NPU_HOST_MEMORY", Arena::kGranularity, kLargestCapacity);
    return std::make_unique<Device>(ids[index], capacity ? *capacity : usable_memory());
  }

  driver::OperatorControls& operator_controls() override {
    return controls_ ? *controls_ : driver::Driver::operator_controls();
  }

  void* allocate_pinned(size_t bytes) override {
    constexpr size_t kAlignment = 64;
    void* memory = std::aligned_alloc(kAlignment, round_up(bytes, kAlignment));
    if (memory == nullptr) {
      throw framework_error(Code::kMemory, "Could not allocate ", bytes,
                            " bytes of pinned memory.");
    }
    return memory;
  }

  void free_pinned(void* memory) override { std::free(memory); }

  // A stream's worker can reach any memory of the process.
  void register_pinned(void*, size_t) override {}
  void unregister_pinned(void*) override {}

  std::unique_ptr<driver::Communicator> create_communicator(
      const driver::GroupSpec& spec) override {
    return host::create_communicator(spec);
  }

 private:
  driver::OperatorControls* const controls_;
};

}  // namespace

std::unique_ptr<driver::Driver> create_driver(driver::OperatorControls* controls) {
  return std::make_unique<Driver>(controls);
}

}  // namespace npu::host
