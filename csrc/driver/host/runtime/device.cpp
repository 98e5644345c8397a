#include "driver/host/runtime/device.h"

#include <cstring>

#include "driver/host/runtime/stream.h"

namespace npu::host {

void Device::free(void* memory) {
  unmap(memory);
  release(memory);
}

void Device::copy(void* destination, const void* source, size_t bytes, driver::CopyKind) {
  if (bytes > 0) std::memcpy(destination, source, bytes);
}

std::unique_ptr<driver::Stream> Device::create_stream(driver::Priority) {
  return std::make_unique<Stream>();
}

std::unique_ptr<driver::Event> Device::create_event(bool timing) {
  return std::make_unique<Event>(timing);
}

}  // namespace npu::host
