// Which allocations a recovery has left in doubt.
#include "core/memory/allocator.h"
#include "core/runtime/stream_capture.h"

namespace npu {

void Allocator::mark_all_unsafe(DeviceIndex device) {
  std::lock_guard lock(mutex_);
  for (const auto& [data, block] : taken_) {
    if (block->stream.device_index() == device)
      unsafe_.insert_or_assign(data, ByteRanges(block->requested));
  }
  has_unsafe_ = !unsafe_.empty();
}

void Allocator::mark_safe(const void* data) {
  std::lock_guard lock(mutex_);
  forget_unsafe(data);
}

void Allocator::mark_safe(const Extent& extent) {
  std::lock_guard lock(mutex_);
  const auto found = unsafe_.find(extent.base);
  if (found == unsafe_.end()) return;
  found->second.remove(extent);
  if (found->second.is_empty()) forget_unsafe(extent.base);
}

void Allocator::mark_safe(const Span& span) {
  std::lock_guard lock(mutex_);
  std::erase_if(unsafe_, [&](const auto& entry) {
    const Block& block = *find(entry.first);
    return block.segment->cache->options.id == span.pool && block.serial >= span.first &&
           block.serial <= span.last;
  });
  has_unsafe_ = !unsafe_.empty();
}

bool Allocator::is_safe(const Extent& extent) {
  std::lock_guard lock(mutex_);
  const auto found = unsafe_.find(extent.base);
  return found == unsafe_.end() || !found->second.overlaps(extent);
}

bool Allocator::has_unsafe_memory() const {
  return has_unsafe_.load(std::memory_order_relaxed) || is_any_capturing();
}

void Allocator::forget_unsafe(const void* data) {
  unsafe_.erase(data);
  has_unsafe_ = !unsafe_.empty();
}

}  // namespace npu
