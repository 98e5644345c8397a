#include "profiler/stream_clock.h"

namespace npu::trace {
namespace {

// Clocks drift apart, and the vendor gives intervals in single precision.
constexpr auto kSyncLife = std::chrono::seconds(1);
constexpr auto kSyncTimeout = std::chrono::seconds(2);
constexpr int kSyncTries = 3;

Time between(const driver::Event& first, const driver::Event& second) {
  return duration_cast<Time>(
      std::chrono::duration<double, std::milli>(first.milliseconds_until(second)));
}

// The try that took the least time has the least error.
std::shared_ptr<const StreamClock::ClockSync> sync_clock(DeviceIndex device) {
  const StreamLease idle(device);
  driver::Stream& stream = driver_stream(idle.get());
  auto best = std::make_shared<StreamClock::ClockSync>();
  Time least = Time::max();
  for (int i = 0; i < kSyncTries; ++i) {
    auto event = open_device(device).create_event(/*timing=*/true);
    const Time before = steady_now();
    event->record(stream);
    if (!event->synchronize(kSyncTimeout)) throw std::runtime_error("The device is stuck.");
    const Time after = steady_now();
    if (after - before >= least) continue;
    least = after - before;
    *best = {std::move(event), after};
  }
  return best;
}

}  // namespace

Time StreamClock::Timestamp::time() const {
  return sync->seen_at + between(*sync->event, *event);
}

Time StreamClock::Timestamp::since(const Timestamp& earlier) const {
  return between(*earlier.event, *event);
}

StreamClock::Timestamp StreamClock::place(c10::Stream stream) {
  const DeviceIndex device = stream.device_index();
  auto& [sync, spare] = devices_[device];
  if (!sync || steady_now() - sync->seen_at > kSyncLife) {
    try {
      sync = sync_clock(device);
    } catch (const std::exception&) {
      // Or every later kernel would wait as long.
      sync = std::make_shared<ClockSync>(ClockSync{nullptr, steady_now() + 30 * kSyncTimeout});
    }
  }
  if (!sync->event) throw std::runtime_error("The device's clock cannot be read.");
  if (spare.empty()) spare.push_back(open_device(device).create_event(/*timing=*/true));
  Timestamp stamp{std::move(spare.back()), sync};
  spare.pop_back();
  stamp.event->record(driver_stream(stream));
  return stamp;
}

void StreamClock::recycle(Timestamp stamp, DeviceIndex device) {
  if (stamp) devices_[device].spare.push_back(std::move(stamp.event));
}

}  // namespace npu::trace
