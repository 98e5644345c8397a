// PyTorch's streams on the driver's. A stream's id is its place in its device's table: 0 is the
// default stream, then come the pools that users draw from, one for each priority, then streams
// that are lent out whole.
#pragma once

#include <c10/core/Stream.h>

#include "core/runtime/device.h"

namespace npu {

using driver::Priority;

c10::Stream default_stream(DeviceIndex index);
// The pool's streams, in turn.
c10::Stream pool_stream(DeviceIndex index, Priority priority = Priority::kNormal);

// Each thread has its own current stream on each device.
c10::Stream current_stream(DeviceIndex index);
c10::Stream exchange_stream(c10::Stream stream);

// Opens the device and creates the stream if need be. Streams are never destroyed.
driver::Stream& driver_stream(c10::Stream stream);
// The stream whose native handle this is.
std::optional<c10::Stream> find_stream(DeviceIndex index, const void* handle);

// These throw the device's asynchronous error, also while they wait.
void synchronize(c10::Stream stream, std::string_view cause = "waiting for a stream");
void synchronize_device(DeviceIndex index);
// For a wait that a card would not make, so that it orders nothing for the sanitizer.
void wait_until_idle(c10::Stream stream);
// For a wait that only a card would make.
void note_host_wait(c10::Stream stream, std::string_view cause);
// Whether some thread is waiting in synchronize_device.
bool is_synchronizing(DeviceIndex index);

// A stream that starts out idle and that nobody else gets while the lease lasts.
class StreamLease {
 public:
  explicit StreamLease(DeviceIndex index, Priority priority = Priority::kNormal);
  StreamLease(const StreamLease&) = delete;
  StreamLease& operator=(const StreamLease&) = delete;
  ~StreamLease();

  c10::Stream get() const { return stream_; }

 private:
  const c10::Stream stream_;
};

}  // namespace npu
