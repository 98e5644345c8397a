#include "profiler/stream_clock.h"

namespace npu::trace {
namespace {

// Clocks drift apart, and the vendor gives intervals in single precision.
constexpr auto kAnchorLife = std::chrono::seconds(1);
constexpr auto kAnchorTimeout = std::chrono::seconds(2);
constexpr int kAnchorTries = 3;

Time between(const driver::Event& first, const driver::Event& second) {
  return duration_cast<Time>(
      std::chrono::duration<double, std::milli>(first.milliseconds_until(second)));
}

// The try that took the least time has the least error.
std::shared_ptr<const StreamClock::Anchor> drop_anchor(DeviceIndex device) {
  const StreamLease idle(device);
  driver::Stream& stream = driver_stream(idle.get());
  auto best = std::make_shared<StreamClock::Anchor>();
  Time least = Time::max();
  for (int i = 0; i < kAnchorTries; ++i) {
    auto event = open_device(device).create_event(/*timing=*/true);
    const Time before = steady_now();
    event->record(stream);
    if (!event->synchronize(kAnchorTimeout)) throw std::runtime_error("The device is stuck.");
    const Time after = steady_now();
    if (after - before >= least) continue;
    least = after - before;
    *best = {std::move(event), after};
  }
  return best;
}

}  // namespace

Time StreamClock::Stamp::time() const {
  return anchor->seen_at + between(*anchor->event, *event);
}

Time StreamClock::Stamp::since(const Stamp& earlier) const {
  return between(*earlier.event, *event);
}

StreamClock::Stamp StreamClock::place(c10::Stream stream) {
  const DeviceIndex device = stream.device_index();
  auto& [anchor, spare] = devices_[device];
  if (!anchor || steady_now() - anchor->seen_at > kAnchorLife) {
    try {
      anchor = drop_anchor(device);
    } catch (const std::exception&) {
      // Or every later kernel would wait as long.
      anchor = std::make_shared<Anchor>(Anchor{nullptr, steady_now() + 30 * kAnchorTimeout});
    }
  }
  if (!anchor->event) throw std::runtime_error("The device's clock cannot be read.");
  if (spare.empty()) spare.push_back(open_device(device).create_event(/*timing=*/true));
  Stamp stamp{std::move(spare.back()), anchor};
  spare.pop_back();
  stamp.event->record(driver_stream(stream));
  return stamp;
}

void StreamClock::recycle(Stamp stamp, DeviceIndex device) {
  if (stamp) devices_[device].spare.push_back(std::move(stamp.event));
}

}  // namespace npu::trace
