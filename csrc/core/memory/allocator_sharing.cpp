// What sharing memory between processes needs from the allocator.
#include "core/memory/allocator.h"

namespace npu {

std::optional<Allocator::Placement> Allocator::locate(const void* data) {
  std::lock_guard lock(mutex_);
  const Block* block = find(data);
  if (block == nullptr) return std::nullopt;
  const Segment& segment = *block->segment;
  return Placement{segment.data, segment.size, segment.is_expandable(), block->stream};
}

void Allocator::watch(void* data, c10::Stream stream) {
  std::lock_guard lock(mutex_);
  ++watched_[data].count;
  note_watched_use(data, stream);
}

void Allocator::note_watched_use(void* data, c10::Stream stream) {
  const auto found = watched_.find(data);
  if (found == watched_.end()) return;
  std::vector<c10::Stream>& streams = found->second.streams;
  if (std::ranges::find(streams, stream) == streams.end()) streams.push_back(stream);
}

std::vector<c10::Stream> Allocator::unwatch(void* data) {
  std::lock_guard lock(mutex_);
  StreamUses& watch = watched_.at(data);
  std::vector<c10::Stream> streams = watch.streams;
  if (--watch.count == 0) watched_.erase(data);
  return streams;
}

}  // namespace npu
