#include "core/graph/external_event.h"

#include "core/graph/capture.h"
#include "core/runtime/errors.h"

namespace npu {

void ExternalEvent::record(c10::Stream stream) {
  run_or_capture(stream, "ExternalEvent.record",
                 [](State& state, c10::Stream on) { state.latest = std::make_shared<Event>(on); });
}

void ExternalEvent::wait(c10::Stream stream) {
  run_or_capture(stream, "ExternalEvent.wait", [](State& state, c10::Stream on) {
    if (state.latest) return state.latest->block(on);
    raise(graph_error(Code::kNotSupported, "An ExternalEvent is awaited that has not been ",
                      "recorded since it was created or reset. A stream cannot wait for a later ",
                      "record, so call record() before wait(), or before the replay that waits."));
  });
}

void ExternalEvent::reset(c10::Stream stream) {
  run_or_capture(stream, "ExternalEvent.reset",
                 [](State& state, c10::Stream) { state.latest.reset(); });
}

void ExternalEvent::run_or_capture(c10::Stream stream, const char* name,
                                   void (*action)(State&, c10::Stream)) {
  driver_stream(stream);  // Checks it.
  const auto run = [state = state_, action](c10::Stream on) {
    const std::lock_guard lock(state->mutex);
    action(*state, on);
  };
  const auto capture = capture_of(stream);
  if (!capture) return run(stream);
  capture->skip_sanitizer();
  capture->add(stream, make_step(name, [run, device = stream.device_index()](const GraphRng&) {
                 run(current_stream(device));
               }));
}

}  // namespace npu
