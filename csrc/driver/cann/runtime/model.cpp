#include "driver/cann/runtime/model.h"

#include <algorithm>

namespace npu::cann {
namespace {

// Recording streams are kept for good, since a model may refer to the one that it came from.
std::mutex spare_recorders_mutex;
auto& spare_recorders = *new std::vector<std::unique_ptr<Stream>>;

std::unique_ptr<Stream> take_recorder(Device& device) {
  const std::lock_guard lock(spare_recorders_mutex);
  const auto found = std::ranges::find_if(
      spare_recorders, [&](const auto& stream) { return &stream->device() == &device; });
  if (found == spare_recorders.end()) return std::make_unique<Stream>(device);
  std::unique_ptr<Stream> stream = std::move(*found);
  spare_recorders.erase(found);
  return stream;
}

}  // namespace

Model::Model(Device& device) : device_(device), recording_(take_recorder(device)) {
  device.bind();
  // Relaxed lets another thread end the capture, and the allocator take memory during it.
  aclmdlRICaptureBegin(recording_->handle(), kRelaxedCapture);
}

Model::~Model() {
  if (device_.is_inherited()) return;
  try {
    finish();
  } catch (const Error&) {
    // Then the vendor has made no model.
  }
  device_.bind();
  if (handle_ != nullptr) aclmdlRIDestroy.unchecked(handle_);
}

void Model::finish() {
  std::unique_ptr<Stream> stream = std::move(recording_);
  if (!stream) return;
  device_.bind();
  aclmdlRICaptureEnd(stream->handle(), &handle_);
  const std::lock_guard lock(spare_recorders_mutex);
  spare_recorders.push_back(std::move(stream));
}

void Model::launch(Stream& stream) const {
  device_.run(aclmdlRIExecuteAsync, handle_, stream.handle());
}

}  // namespace npu::cann
