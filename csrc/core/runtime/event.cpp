#include "core/runtime/event.h"

#include "core/check/findings.h"
#include "core/runtime/errors.h"
#include "core/runtime/stream_capture.h"
#include "core/runtime/wait.h"

namespace npu {

Event::Event(c10::Stream stream, bool timing)
    : device_(stream.device_index()), event_(open_device(device_).create_event(timing)) {
  record(stream);
}

void Event::record(c10::Stream stream) {
  if (stream.device_index() != device_) {
    raise(framework_error(Code::kParam, "An event of npu:", int{device_},
                          " cannot be recorded on a stream of ", stream.device(),
                          ". Create one event for each device."));
  }
  event_->record(driver_stream(stream));
  if (sanitizer::is_on()) sanitizer::record(stream, clock_);
  // Not written outside captures, where threads may share an event.
  if (auto mark = StreamCapture::mark(stream); mark || mark_) mark_ = std::move(mark);
}

void Event::block(c10::Stream stream) const {
  driver_stream(stream).wait(*event_);
  if (sanitizer::is_on()) sanitizer::stream_waits(stream, clock_);
  if (mark_) StreamCapture::wait(*mark_, stream);
}

std::shared_ptr<StreamCapture> Event::capture() const {
  return mark_ ? mark_->capture.lock() : nullptr;
}

bool Event::is_in_capture() const {
  return mark_ && !mark_->capture.expired();
}

bool Event::query() const {
  check_not_forked();
  return event_->query();
}

void Event::synchronize() const {
  if (const auto open = capture()) open->refuse("Synchronizing with an event of the capture");
  if (!query()) {
    wait_until([&](driver::Timeout slice) {
      check_fault(device_);
      return event_->synchronize(slice);
    });
  }
  check_fault(device_);
  if (findings::is_on())
    findings::report({findings::Kind::kSynchronization, "waiting for an event"});
  note_reached();
}

void Event::note_reached() const {
  if (sanitizer::is_on()) sanitizer::host_waits(clock_);
}

void Event::check_not_captured() const {
  if (!mark_) return;
  raise(graph_error(Code::kNotSupported, "An event that was recorded in a capture has no time. ",
                    "Record the events before and after replay() instead."));
}

double Event::milliseconds_until(const Event& end) const {
  check_not_forked();
  check_not_captured();
  end.check_not_captured();
  return event_->milliseconds_until(*end.event_);
}

std::chrono::microseconds Event::timestamp() const {
  check_not_forked();
  check_not_captured();
  return with_torch_errors([&] { return event_->timestamp(); });
}

void Event::share() {
  event_ = with_torch_errors([&] { return open_device(device_).create_shared_event(); });
}

std::string Event::export_handle() const {
  check_not_forked();
  return event_->export_handle();
}

void Event::import_handle(const std::string& handle) {
  event_ = with_torch_errors([&] { return open_device(device_).import_event(handle); });
}

}  // namespace npu
