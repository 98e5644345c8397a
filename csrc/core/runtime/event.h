#pragma once

#include "core/check/sanitizer.h"
#include "core/runtime/stream.h"

namespace npu {

class StreamCapture;
struct CaptureMark;

// A driver event that knows its device. It is recorded from the start. On a captured stream it also
// marks a place in the graph, and a stream that waits for it becomes part of that capture.
class Event {
 public:
  explicit Event(c10::Stream stream, bool timing = false);

  void record(c10::Stream stream);
  // Makes later work on the stream wait. The caller does not.
  void block(c10::Stream stream) const;
  // Whether it is reached. That says nothing about whether the work before it succeeded.
  bool query() const;
  // Tells the sanitizer that the program has been told so.
  void note_reached() const;
  // Throws the device's asynchronous error, also while it waits.
  void synchronize() const;
  // Throws if it was last recorded in a capture, which gives it no time.
  void check_not_captured() const;
  double milliseconds_until(const Event& end) const;
  std::chrono::microseconds timestamp() const;

  // Makes this an event that other processes can import. It then counts as reached.
  void share();
  std::string export_handle() const;
  // Makes this the event that another process has exported.
  void import_handle(const std::string& handle);

  // The capture in which it was last recorded, while that goes on.
  std::shared_ptr<StreamCapture> capture() const;
  bool is_in_capture() const;
  void set_capture_mark(std::shared_ptr<const CaptureMark> mark) { mark_ = std::move(mark); }

  DeviceIndex device() const { return device_; }

 private:
  DeviceIndex device_;
  std::unique_ptr<driver::Event> event_;
  std::shared_ptr<const CaptureMark> mark_;
  sanitizer::VectorClock clock_;
};

}  // namespace npu
