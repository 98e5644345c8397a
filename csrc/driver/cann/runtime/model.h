// The vendor's capture: work that is recorded once, and then launched as one task.
#pragma once

#include "driver/cann/runtime/stream.h"

namespace npu::cann {

// One thread at a time may use it, and it must outlast its launches.
class Model {
 public:
  // Records on a stream that nobody else knows, since a mere query would break the capture.
  explicit Model(Device& device);
  Model(const Model&) = delete;
  ~Model();

  // Until finish(), what is enqueued here does not run, but becomes part of the model.
  Stream& recording_stream() const { return *recording_; }
  void finish();
  void launch(Stream& stream) const;

 private:
  Device& device_;
  std::unique_ptr<Stream> recording_;
  Handle handle_ = nullptr;
};

}  // namespace npu::cann
