// An event that crosses the edge of a graph: in a capture, each call is a step of every replay.
#pragma once

#include "core/runtime/event.h"

namespace npu {

// Any thread may call it. Graphs share its state, so it may be destroyed before them.
class ExternalEvent {
 public:
  void record(c10::Stream stream);
  // A wait must follow a record: the host driver's kernels could not run ahead to a later one.
  void wait(c10::Stream stream);
  void reset(c10::Stream stream);

 private:
  struct State {
    std::mutex mutex;
    std::shared_ptr<const Event> latest;
  };

  void run_or_capture(c10::Stream stream, const char* name, void (*action)(State&, c10::Stream));

  const std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace npu
