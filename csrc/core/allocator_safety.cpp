// Which allocations a recovery has left in doubt.
#include "core/allocator.h"

namespace npu {

void Allocator::mark_all_unsafe(DeviceIndex device) {
  std::lock_guard lock(mutex_);
  for (const auto& [data, block] : taken_) {
    if (block->stream.device_index() == device) unsafe_.insert(data);
  }
  has_unsafe_ = !unsafe_.empty();
}

void Allocator::mark_safe(const void* data) {
  std::lock_guard lock(mutex_);
  forget_unsafe(data);
}

bool Allocator::is_safe(const void* data) {
  std::lock_guard lock(mutex_);
  return unsafe_.count(data) == 0;
}

void Allocator::forget_unsafe(const void* data) {
  unsafe_.erase(data);
  has_unsafe_ = !unsafe_.empty();
}

}  // namespace npu
