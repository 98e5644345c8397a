// Tells when a stream passed a point, on the host's steady clock. A card has a clock of its own, so
// each event is measured from a sync point: an event that the host has watched happen.
#pragma once

#include <map>

#include "core/runtime/stream.h"
#include "profiler/trace.h"

namespace npu::trace {

using driver::steady_now;

// Not safe for several threads at once.
class StreamClock {
 public:
  struct ClockSync {
    std::unique_ptr<driver::Event> event;
    Time seen_at;  // Just after it happened, so that no work seems to start before its launch.
  };

  struct Timestamp {
    explicit operator bool() const { return event != nullptr; }
    // These two once it is reached.
    Time time() const;
    Time since(const Timestamp& earlier) const;

    std::unique_ptr<driver::Event> event;
    std::shared_ptr<const ClockSync> sync;
  };

  Timestamp place(c10::Stream stream);
  // A card has only so many events.
  void recycle(Timestamp stamp, DeviceIndex device);

 private:
  struct PerDevice {
    std::shared_ptr<const ClockSync> sync;
    std::vector<std::unique_ptr<driver::Event>> spare;
  };

  std::map<DeviceIndex, PerDevice> devices_;
};

}  // namespace npu::trace
