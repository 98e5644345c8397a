#include "distributed/backend/ddp_timer.h"

#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "core/runtime/event.h"

namespace npu::hccl {
namespace {

class DdpTimer final : public c10d::Timer {
 public:
  explicit DdpTimer(c10::Device device) : device_(device.index()) {}

  void record(Event moment) override {
    Timer::record(moment);
    events_.insert_or_assign(moment, npu::Event(current_stream(device_), /*timing=*/true));
  }

  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const auto first = events_.find(start), last = events_.find(end);
    if (first == events_.end() || last == events_.end()) return std::nullopt;
    first->second.synchronize();
    last->second.synchronize();
    double milliseconds = 0;
    try {
      milliseconds = first->second.milliseconds_until(last->second);
    } catch (const Error&) {
      return std::nullopt;  // A card's events lose their times when its work is aborted.
    }
    // An end before its start is left over from an earlier step.
    return milliseconds < 0 ? std::nullopt : std::optional(std::llround(milliseconds * 1e6));
  }

 private:
  const DeviceIndex device_;
  std::map<Event, npu::Event> events_;
};

}  // namespace

void register_ddp_timer() {
  c10d::TimerRegistry()->Register(
      kNpu, [](c10::Device device) { return std::make_unique<DdpTimer>(device); });
}

}  // namespace npu::hccl
