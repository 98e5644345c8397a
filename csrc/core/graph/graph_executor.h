// Replays a recording. The stream that began the capture becomes the current one, and each other
// stream that got work becomes one of the player's own. One thread at a time may use it.
#pragma once

#include "core/graph/graph_steps.h"
#include "core/runtime/event.h"

namespace npu {

class GraphExecutor {
 public:
  GraphExecutor(Recording recording, DeviceIndex device);

  void replay();
  // Waits for the latest replay, however it ends.
  void drain() const;
  // In Graphviz's language.
  void describe(std::ostream& out) const;

  DeviceIndex device() const { return device_; }

 private:
  struct StepStream {
    const StreamLease* side = nullptr;  // Null for the current stream.
    std::optional<Event> reached;       // If a step on another stream follows this one.
  };

  void launch_steps(c10::Stream caller);
  void rejoin(c10::Stream caller);

  const DeviceIndex device_;
  Recording recording_;
  std::vector<StepStream> places_;  // Of each node.
  std::vector<Step*> detached_;
  std::map<c10::StreamId, StreamLease> sides_;
  Event ended_;
};

}  // namespace npu
