// What torch.Stream, torch.Event, device guards and autograd call.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "core/callback_stream.h"
#include "core/graph/capture.h"
#include "core/memory/allocator.h"
#include "core/registration.h"
#include "core/runtime/event.h"
#include "core/runtime/runtime_options.h"

namespace npu {
namespace {

using c10::Device;
using c10::Stream;

Event& as_event(void* handle) {
  return *static_cast<Event*>(handle);
}

// Whoever is told that work has ended will go on to read its output.
bool unless_faulted(bool ended, DeviceIndex device) {
  check_fault(device);
  return ended;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kNpu; }

  DeviceIndex deviceCount() const noexcept override {
    try {
      return static_cast<DeviceIndex>(inventory().count);
    } catch (const Error&) {
      return 0;  // A malformed setting, which the first use of a device reports.
    }
  }

  c10::DeviceCapability getDeviceCapability(Device) const override {
    c10::DeviceCapability all;
    for (size_t type = 0; type < c10::NUMBER_OF_DEVICE_CAPABILITIES; ++type) {
      if (c10::isQIntType(static_cast<c10::ScalarType>(type))) {
        all.capability_data.capability_bits &= ~(uint64_t{1} << type);
      }
    }
    return all;
  }

  Device getDevice() const override { return {kNpu, current_device()}; }
  void setDevice(Device device) const override { select_device(device.index()); }
  Device exchangeDevice(Device device) const override {
    return {kNpu, exchange_device(checked_index(device.index()))};
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) exchange_device(device.index());
  }

  Stream getStream(Device device) const override { return current_stream(device.index()); }
  Stream getDefaultStream(Device device) const override { return default_stream(device.index()); }
  // Futures call this before each callback, at normal priority. torch.Stream calls the next.
  Stream getStreamFromGlobalPool(Device device, bool is_high_priority) const override {
    return is_high_priority ? getNewStream(device, -1) : callback_stream(device.index());
  }
  Stream getNewStream(Device device, int priority) const override {
    return pool_stream(device.index(), priority < 0 ? Priority::kHigh : Priority::kNormal);
  }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = exchange_stream(stream);
    follow_callback_stream(stream);
    return previous;
  }
  void* getStreamNativeHandle(const Stream stream) const override {
    const auto captured_handle = capture_rules().native_handle;
    return captured_handle ? captured_handle(stream) : driver_stream(stream).handle();
  }
  bool isStreamCapturing(const Stream& stream) const override {
    return capture_of(stream) != nullptr;
  }
  bool queryStream(const Stream& stream) const override {
    refuse_waiting_in_capture(stream, "Querying the stream");
    const bool is_idle = unless_faulted(driver_stream(stream).query(), stream.device_index());
    if (is_idle && sanitizer::is_on()) sanitizer::host_waits(stream);
    return is_idle;
  }
  void synchronizeStream(const Stream& stream) const override {
    refuse_waiting_in_capture(stream, "Synchronizing the stream");
    note_synchronization();
    synchronize(stream);
  }
  void synchronizeDevice(const DeviceIndex index) const override {
    if (const auto capture = Capture::barring_synchronization(checked_index(index))) {
      capture->refuse("Synchronizing the device");
    }
    synchronize_device(index);
  }

  void record(void** event, const Stream& stream, const DeviceIndex,
              const c10::EventFlag flag) const override {
    if (*event != nullptr) return as_event(*event).record(stream);
    *event = new Event(stream, /*timing=*/flag == c10::EventFlag::BACKEND_DEFAULT);
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (event != nullptr) as_event(event).block(stream);
  }
  bool queryEvent(void* event) const override {
    if (event == nullptr) return true;
    if (const auto open = as_event(event).capture())
      open->refuse("Querying an event of the capture");
    const bool is_reached = unless_faulted(as_event(event).query(), as_event(event).device());
    if (is_reached) as_event(event).note_reached();
    return is_reached;
  }
  void synchronizeEvent(void* event) const override {
    if (event != nullptr) as_event(event).synchronize();
  }
  double elapsedTime(void* start, void* end, const DeviceIndex) const override {
    return as_event(start).milliseconds_until(as_event(end));
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    allocator().recordStream(data, stream);
  }
};

}  // namespace

void register_guard() {
  c10::impl::registerDeviceGuard(kNpu, new Guard);
}

}  // namespace npu
