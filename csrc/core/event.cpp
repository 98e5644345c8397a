#include "core/event.h"

#include "core/errors.h"
#include "core/wait.h"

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
}

void Event::block(c10::Stream stream) const {
  driver_stream(stream).wait(*event_);
}

bool Event::query() const {
  check_not_forked();
  return event_->query();
}

void Event::synchronize() const {
  if (!query()) {
    wait_until([&](driver::Timeout slice) {
      check_fault(device_);
      return event_->synchronize(slice);
    });
  }
  check_fault(device_);
}

double Event::milliseconds_until(const Event& end) const {
  check_not_forked();
  return event_->milliseconds_until(*end.event_);
}

void Event::share() {
  event_ = with_torch_errors([&] { return open_device(device_).create_shared_event(); });
}

void Event::import_handle(const std::string& handle) {
  event_ = with_torch_errors([&] { return open_device(device_).import_event(handle); });
}

}  // namespace npu
