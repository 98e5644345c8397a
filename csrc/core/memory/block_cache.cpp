#include "core/memory/block_cache.h"

#include <c10/core/AllocatorConfig.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "util/round_up.h"

namespace npu {
namespace {

using c10::CachingAllocator::kMinLargeAlloc;
using c10::CachingAllocator::kSmallBuffer;
using c10::CachingAllocator::kSmallSize;

// A block of max_split_size or more is never split, so it serves only requests of about its size.
bool would_waste(const Block& block, const BlockRequest& request) {
  const AllocatorConfig& config = request.config;
  return block.size >= config.max_split_size &&
         (request.size < config.max_split_size ||
          block.size >= request.size + config.max_non_split_rounding);
}

bool can_grow(const Block* block) {
  return block->next != nullptr && !block->next->is_mapped;
}

void* native_handle_of(c10::Stream stream) {
  return c10::impl::getDeviceGuardImpl(kNpu)->getStreamNativeHandle(stream);
}

}  // namespace

bool BlockCache::expands(const BlockRequest& request) const {
  return request.is_expandable && options.is_caching && !options.source && !options.no_split;
}

BlockCache::Kind BlockCache::kind_of(const BlockRequest& request) const {
  return {request.stream.id(), request.is_small, expands(request)};
}

Block* BlockCache::reuse(const BlockRequest& request) {
  const Kind kind = kind_of(request);
  const auto matches = [&](auto entry) { return entry != free_.end() && kind_of(*entry) == kind; };
  auto fit = free_.lower_bound(Key{kind, request.size, nullptr});
  if (!matches(fit)) return nullptr;
  // A block that can grow is the best start for a later, larger request, so it is used last.
  while (can_grow(*fit) && matches(std::next(fit))) ++fit;
  Block* block = *fit;
  if (would_waste(*block, request) && block->size > usual_segment_size(request)) return nullptr;
  free_.erase(fit);
  account.count_split(*block, -1);
  return carve(block, request);
}

Block* BlockCache::grow(const BlockRequest& request) {
  Block* block = expands(request) ? expand(request) : add_plain_segment(request);
  return block == nullptr ? nullptr : carve(block, request);
}

Block* BlockCache::carve(Block* block, const BlockRequest& request) {
  block->is_oversize = request.size >= request.config.max_split_size;
  // The rest of a large block is worth keeping only if a large request can use it.
  const size_t useless = block->is_small || block->segment->is_expandable() ? 0 : kSmallSize;
  if (block->size - request.size > useless && !block->is_oversize && !options.no_split) {
    insert_free(block->split(request.size));
  }
  block->is_taken = true;
  block->segment->last_use = ++clock_;
  if (taken_ += block->size; taken_ > peak_taken_) {
    peak_taken_ = taken_;
    unmapped_since_peak_ = 0;
  }
  return block;
}

void BlockCache::put_back(Block* block) {
  account.count_reusable(*block);
  taken_ -= block->size;
  block->is_taken = block->is_freed = block->is_counted = false;
  block->context = nullptr;
  if (options.is_caching) {
    merge_and_insert(block);
  } else {
    free_segment(block);
  }
}

Block* BlockCache::merge_and_insert(Block* block) {
  if (block->next != nullptr && block->next->is_free()) {
    erase_free(block->next);
    block->absorb_next();
  }
  if (block->previous != nullptr && block->previous->is_free()) {
    block = block->previous;
    erase_free(block);
    block->absorb_next();
  }
  insert_free(block);
  return block;
}

void BlockCache::insert_free(Block* block) {
  free_.insert(block);
  account.count_split(*block, +1);
}

void BlockCache::erase_free(Block* block) {
  free_.erase(block);
  account.count_split(*block, -1);
}

size_t BlockCache::usual_segment_size(const BlockRequest& request) const {
  const size_t shared = request.is_small ? kSmallBuffer : request.config.large_segment_size;
  return round_up(request.size < kMinLargeAlloc ? shared : request.size, account.rules.granularity);
}

Block* BlockCache::add_plain_segment(const BlockRequest& request) {
  const size_t least =
      options.is_caching ? round_up(request.size, account.rules.granularity) : request.size;
  size_t size = options.is_caching ? usual_segment_size(request) : least;
  void* data = allocate_segment(size, request.stream);
  if (data == nullptr && size > least) data = allocate_segment(size = least, request.stream);
  if (data == nullptr) return nullptr;
  Block* block = add_segment(data, size, /*piece=*/0, request);
  account.count_reserved(*block, +1, request.context);
  return block;
}

void* BlockCache::allocate_segment(size_t size, c10::Stream stream) {
  if (!account.has_room(size)) return nullptr;
  return options.source ? options.source->allocate(size, account.index, native_handle_of(stream))
                        : account.device.allocate(size);
}

void BlockCache::free_segment(Block* block) {
  if (options.source) {
    options.source->free(block->data, block->size, account.index, native_handle_of(block->stream));
  } else {
    account.device.free(block->data);
  }
  account.count_reserved(*block, -1, block->segment->context);
  erase_segment(block);
}

Block* BlockCache::add_segment(void* data, size_t size, size_t piece, const BlockRequest& request) {
  auto* start = static_cast<std::byte*>(data);
  Segment& segment = segments_[start] = {this, start, size, piece, request.context};
  segment.is_oversize = size >= request.config.max_split_size;
  segment.first = new Block{&segment, start, size, request.stream, request.is_small, piece == 0};
  account.count_segment(*segment.first, +1);
  return segment.first;
}

void BlockCache::erase_segment(Block* block) {
  account.count_segment(*block, -1);
  segments_.erase(block->data);
  delete block;
}

std::vector<Block*> BlockCache::spare_blocks() const {
  std::vector<Block*> blocks;
  std::ranges::copy_if(free_, std::back_inserter(blocks), [](const Block* block) {
    return block->segment->is_expandable() ? whole_pieces(*block).second > 0
                                           : block->is_whole_segment();
  });
  return blocks;
}

std::vector<c10::Stream> BlockCache::streams_with_spare_memory() const {
  std::vector<c10::Stream> streams;
  for (const Block* block : spare_blocks()) {
    if (streams.empty() || streams.back() != block->stream) streams.push_back(block->stream);
  }
  return streams;
}

void BlockCache::release_spare_memory(bool only_expandable) {
  for (Block* block : spare_blocks()) {
    const bool is_expandable = block->segment->is_expandable();
    if ((only_expandable && !is_expandable) || !driver_stream(block->stream).query()) continue;
    erase_free(block);
    if (is_expandable) {
      unmap_whole_pieces(block);
    } else {
      free_segment(block);
    }
  }
  peak_taken_ = taken_;
}

void BlockCache::release_oldest_segments(size_t reserved_goal) {
  if (account.reserved() <= reserved_goal) return;
  std::vector<Block*> blocks = spare_blocks();
  std::ranges::sort(blocks, {}, [](const Block* block) { return block->segment->last_use; });
  for (Block* block : blocks) {
    if (account.reserved() <= reserved_goal) break;
    if (block->segment->is_expandable() || !driver_stream(block->stream).query()) continue;
    erase_free(block);
    free_segment(block);
  }
}

// Each mapped stretch of an expandable segment counts as one, as PyTorch's viewer expects.
void BlockCache::describe(std::vector<SegmentInfo>& segments) const {
  for (const auto& [start, segment] : segments_) {
    for (const Block* block = segment.first; block != nullptr; block = block->next) {
      if (!block->is_mapped) continue;
      if (block->previous == nullptr || !block->previous->is_mapped) {
        SegmentInfo& info = segments.emplace_back();
        info.device = account.index;
        info.address = reinterpret_cast<size_t>(block->data);
        info.stream = stream_label(block->stream);
        info.is_large = !block->is_small;
        info.is_expandable = segment.is_expandable();
        info.owner_private_pool_id = options.id;
        info.context_when_allocated = segment.context;
      }
      SegmentInfo& info = segments.back();
      auto& part = info.blocks.emplace_back();
      part.size = block->size;
      part.active = block->is_taken;
      part.allocated = block->is_taken && !block->is_freed;
      part.requested_size = part.active ? block->requested : 0;
      part.context_when_allocated = block->context;
      info.total_size += part.size;
      info.requested_size += part.requested_size;
      if (part.active) info.active_size += part.size;
      if (part.allocated) info.allocated_size += part.size;
    }
  }
}

}  // namespace npu
