// One pool's memory on one device. A free block serves only the stream of its segment, whose order
// makes reuse safe. Not thread-safe, and never blocks.
#pragma once

#include <map>
#include <set>

#include "core/memory/memory_account.h"
#include "core/memory/memory_pool.h"

namespace npu {

struct BlockRequest {
  size_t size;  // With padding, and rounded.
  c10::Stream stream;
  bool is_small;
  bool is_expandable;  // If the pool allows it.
  const AllocatorConfig& config;
  const Context& context;
};

class BlockCache {
 public:
  BlockCache(MemoryAccount& account, const PoolOptions& options)
      : account(account), options(options) {}
  BlockCache(const BlockCache&) = delete;

  // Null if no free block fits.
  Block* reuse(const BlockRequest& request);
  // Null if the driver or the memory fraction allows no more.
  Block* grow(const BlockRequest& request);
  // Without caching, no queued work may still use the block.
  void put_back(Block* block);

  // Spare memory is whole segments, and whole pieces of expandable ones, that are free.
  std::vector<c10::Stream> streams_with_spare_memory() const;
  // These give it back to the driver, except where its stream is still busy.
  void release_spare_memory(bool only_expandable = false);
  void release_oldest_segments(size_t reserved_goal);

  bool is_empty() const { return segments_.empty(); }
  void describe(std::vector<SegmentInfo>& segments) const;

  MemoryAccount& account;
  const PoolOptions options;
  bool is_abandoned = false;  // Its MemoryPool is gone.

 private:
  // Blocks of one kind can stand in for each other.
  using Kind = std::tuple<c10::StreamId, bool, bool>;
  using Key = std::tuple<Kind, size_t, std::byte*>;
  static Kind kind_of(const Block* block) {
    return {block->stream.id(), block->is_small, block->segment->is_expandable()};
  }
  struct BestFit {
    using is_transparent = void;
    static const Key& key(const Key& key) { return key; }
    static Key key(const Block* block) { return {kind_of(block), block->size, block->data}; }
    bool operator()(const auto& a, const auto& b) const { return key(a) < key(b); }
  };

  Kind kind_of(const BlockRequest& request) const;
  bool expands(const BlockRequest& request) const;
  Block* carve(Block* block, const BlockRequest& request);
  Block* merge_and_insert(Block* block);
  void insert_free(Block* block);
  void erase_free(Block* block);

  size_t usual_segment_size(const BlockRequest& request) const;
  Block* add_plain_segment(const BlockRequest& request);
  void* allocate_segment(size_t size, c10::Stream stream);
  void free_segment(Block* block);
  Block* add_segment(void* data, size_t size, size_t piece, const BlockRequest& request);
  void erase_segment(Block* block);
  std::vector<Block*> spare_blocks() const;

  // In block_cache_expandable.cpp.
  Block* expand(const BlockRequest& request);
  Block* add_range(const BlockRequest& request);
  Block* map(Block* gap, size_t bytes, const Context& context);
  void unmap_holes(const Block& place, size_t size, size_t cost);
  size_t unmap_whole_pieces(Block* block, size_t wanted = SIZE_MAX);
  void release_if_unmapped(Block* gap);
  static std::pair<size_t, size_t> whole_pieces(const Block& block);

  std::map<std::byte*, Segment> segments_;
  std::set<Block*, BestFit> free_;
  uint64_t clock_ = 0;
  size_t taken_ = 0;       // In bytes, scratch included.
  size_t peak_taken_ = 0;  // Since the cache was last emptied.
  size_t mapped_ = 0;      // Of expandable segments.
  size_t unmapped_since_peak_ = 0;
};

}  // namespace npu
