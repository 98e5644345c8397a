#include "driver/cann/driver.h"

#include "driver/cann/hccl/communicator.h"
#include "driver/cann/runtime/installation.h"
#include "driver/cann/runtime/stream.h"
#include "util/settings.h"

namespace npu::cann {
namespace {

constexpr size_t kOverflowBytes = 64;
constexpr auto kOverflowTimeout = std::chrono::seconds(30);

class Driver final : public driver::Driver, private driver::OperatorControls {
 public:
  explicit Driver(std::string advice) : advice_(std::move(advice)) {}

  std::string name() const override { return "cann"; }
  driver::Inventory inventory() const override {
    driver::Inventory found = take_inventory();
    if (found.count == 0) found.problem += " " + advice_;
    return found;
  }
  std::string version(const std::string& component) const override {
    return installed_version(component);
  }
  driver::OperatorControls& operator_controls() override { return *this; }

  std::unique_ptr<driver::Device> open(int index) override {
    // A drill that passed because its setting was ignored would mislead.
    if (settings::text("TORCH_NPU_FAULTS")) {
      throw framework_error(
          Code::kNotSupported,
          "TORCH_NPU_FAULTS injects faults into the host driver only, and this is "
          "the cann driver. Unset it, or set TORCH_NPU_DRIVER=host.");
    }
    start_runtime();
    return std::make_unique<Device>(index, saturates_);
  }

  void prefer(int index) override { preferred_ = index; }
  void finalize() override { stop_runtime(); }

  void* allocate_pinned(size_t bytes) override {
    void* memory = nullptr;
    Device::bind_any(preferred_);
    aclrtMallocHost(&memory, bytes);
    return memory;
  }

  void free_pinned(void* memory) override {
    Device::bind_any(preferred_);
    aclrtFreeHost(memory);
  }

  void register_pinned(void* memory, size_t bytes) override {
    Device::bind_any(preferred_);
    aclrtHostRegisterV2(memory, bytes, kRegisterMapped | kRegisterPinned);
  }

  void unregister_pinned(void* memory) override {
    Device::bind_any(preferred_);
    aclrtHostUnregister(memory);
  }

  std::unique_ptr<driver::Communicator> create_communicator(
      const driver::GroupSpec& spec) override {
    if (const driver::Inventory found = inventory(); found.count == 0) {
      throw framework_error(Code::kUnavailable, "No NPU is available. ", found.problem);
    }
    return cann::create_communicator(spec);
  }

 private:
  void init_dump() override {
    start_runtime();
    aclmdlInitDump();
  }
  void set_dump(const driver::DumpRequest& request) override {
    aclmdlSetDump(request.config_file.c_str());
  }
  void finalize_dump() override { aclmdlFinalizeDump(); }

  void set_timeout(std::chrono::milliseconds limit) override {
    Device::bind_any(preferred_);
    if (uint64_t actual = 0; aclrtSetOpExecuteTimeOutV2.exists()) {
      return aclrtSetOpExecuteTimeOutV2(std::chrono::microseconds(limit).count(), &actual);
    }
    aclrtSetOpExecuteTimeOut(
        static_cast<uint32_t>(std::chrono::ceil<std::chrono::seconds>(limit).count()));
  }

  void saturate() override { saturates_ = true; }

  bool has_overflowed(int index) override {
    Device& device = Device::at(index);
    const std::shared_ptr<void> status(device.allocate(kOverflowBytes),
                                       [&](void* memory) { device.free(memory); });
    on_own_stream(device, [&](Handle stream) {
      aclrtGetOverflowStatus(status.get(), kOverflowBytes, stream);
    });
    uint32_t flag = 0;
    device.copy(&flag, status.get(), sizeof(flag), driver::CopyKind::kDeviceToHost);
    return flag != 0;
  }

  void clear_overflow(int index) override {
    on_own_stream(Device::at(index), aclrtResetOverflowStatus);
  }

  template <typename Enqueue>
  static void on_own_stream(Device& device, const Enqueue& enqueue) {
    Stream stream(device);
    enqueue(stream.handle());
    if (!stream.synchronize(kOverflowTimeout))
      throw framework_error(Code::kTimeout, "The card did not give its overflow flag.");
    device.fault().check();
  }

  const std::string advice_;
  bool saturates_ = false;
  std::atomic<int> preferred_{0};
};

}  // namespace

std::unique_ptr<driver::Driver> create_driver(std::string advice) {
  return std::make_unique<Driver>(std::move(advice));
}

}  // namespace npu::cann
