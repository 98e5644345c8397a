#include "core/block_cache.h"

#include <c10/core/AllocatorConfig.h>

#include "driver/round_up.h"

namespace npu {
namespace {

using namespace c10::CachingAllocator;

constexpr size_t kLargeSegment = 20 << 20;
constexpr size_t kLargestRequest = size_t{1} << 60;

void change(StatArray& stat, const Block& block, int64_t amount) {
  const StatType pool = block.is_small ? StatType::SMALL_POOL : StatType::LARGE_POOL;
  for (StatType type : {StatType::AGGREGATE, pool}) {
    Stat& entry = stat[static_cast<size_t>(type)];
    amount >= 0 ? entry.increase(amount) : entry.decrease(-amount);
  }
}

void change(StatArray& count, StatArray& bytes, const Block& block, int64_t sign) {
  change(count, block, sign);
  change(bytes, block, sign * static_cast<int64_t>(block.size));
}

bool is_whole_segment(const Block* block) {
  return block->previous == nullptr && block->next == nullptr;
}

// Merges the block behind `block` into it.
void absorb_next(Block* block) {
  const std::unique_ptr<Block> absorbed(block->next);
  block->size += absorbed->size;
  block->next = absorbed->next;
  if (block->next != nullptr) block->next->previous = block;
}

}  // namespace

Block* BlockCache::take(size_t bytes, c10::Stream stream) {
  if (bytes > kLargestRequest) return nullptr;
  const size_t size = round_up(bytes + rules_.padding, kMinBlockSize);
  Block wanted{nullptr, size, stream, /*is_small=*/size <= kSmallSize};

  Block* block = nullptr;
  const auto fit = free_.lower_bound(&wanted);
  if (fit != free_.end() && (*fit)->stream == stream && (*fit)->is_small == wanted.is_small) {
    block = *fit;
    erase_free(block);
  } else if (block = add_segment(size, wanted.is_small, stream); block == nullptr) {
    return nullptr;
  }

  // The rest of a large block is worth keeping only if a large request can use it.
  if (const size_t rest = block->size - size; rest > (block->is_small ? 0 : kSmallSize)) {
    auto* tail = new Block{block->data + size, rest, stream, block->is_small, block, block->next};
    if (tail->next != nullptr) tail->next->previous = tail;
    block->next = tail;
    block->size = size;
    insert_free(tail);
  }
  block->is_taken = true;
  block->requested = bytes;
  return block;
}

void BlockCache::put_back(Block* block) {
  if (block->is_counted) {
    change(stats.active, stats.active_bytes, *block, -1);
    change(stats.requested_bytes, *block, -static_cast<int64_t>(block->requested));
  }
  block->is_taken = block->is_freed = block->is_counted = false;
  if (block->next != nullptr && !block->next->is_taken) {
    erase_free(block->next);
    absorb_next(block);
  }
  if (block->previous != nullptr && !block->previous->is_taken) {
    block = block->previous;
    erase_free(block);
    absorb_next(block);
  }
  insert_free(block);
}

Block* BlockCache::add_segment(size_t size, bool is_small, c10::Stream stream) {
  const size_t least = round_up(size, rules_.granularity);
  const size_t usual = is_small ? kSmallBuffer : size < kMinLargeAlloc ? kLargeSegment : least;
  size_t segment_size = std::max(usual, least);
  void* data = device_.allocate(segment_size);
  if (data == nullptr && segment_size > least) data = device_.allocate(segment_size = least);
  if (data == nullptr) return nullptr;
  auto* block = new Block{static_cast<std::byte*>(data), segment_size, stream, is_small};
  change(stats.segment, stats.reserved_bytes, *block, +1);
  ++stats.num_device_alloc;
  return block;
}

std::vector<c10::Stream> BlockCache::streams_with_free_segments() const {
  std::vector<c10::Stream> streams;
  for (const Block* block : free_) {
    if (is_whole_segment(block) && (streams.empty() || streams.back() != block->stream)) {
      streams.push_back(block->stream);
    }
  }
  return streams;
}

void BlockCache::release_free_segments() {
  for (auto entry = free_.begin(); entry != free_.end();) {
    Block* block = *entry++;
    if (!is_whole_segment(block) || !driver_stream(block->stream).query()) continue;
    device_.free(block->data);
    erase_free(block);
    change(stats.segment, stats.reserved_bytes, *block, -1);
    ++stats.num_device_free;
    delete block;
  }
}

void BlockCache::count_allocated(Block& block) {
  block.is_counted = true;
  change(stats.allocation, stats.allocated_bytes, block, +1);
  change(stats.active, stats.active_bytes, block, +1);
  change(stats.requested_bytes, block, static_cast<int64_t>(block.requested));
}

void BlockCache::count_freed(const Block& block) {
  if (block.is_counted) change(stats.allocation, stats.allocated_bytes, block, -1);
}

void BlockCache::insert_free(Block* block) {
  free_.insert(block);
  if (!is_whole_segment(block))
    change(stats.inactive_split, stats.inactive_split_bytes, *block, +1);
}

void BlockCache::erase_free(Block* block) {
  free_.erase(block);
  if (!is_whole_segment(block))
    change(stats.inactive_split, stats.inactive_split_bytes, *block, -1);
}

}  // namespace npu
