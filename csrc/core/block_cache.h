// One device's cached memory: segments from the driver, cut into blocks. A free block serves only
// the stream of its segment, whose order makes reuse safe. Not thread-safe, and never blocks.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <set>

#include "core/event.h"

namespace npu {

struct Block {
  // Another stream's claim, which outlasts a free until that stream has caught up.
  struct Use {
    c10::Stream stream;
    uint64_t claims;
    std::optional<Event> reached;  // Recorded when the block is freed.
  };

  std::byte* data;
  size_t size;
  c10::Stream stream;
  bool is_small;
  Block* previous = nullptr;  // Neighbours in the segment.
  Block* next = nullptr;

  bool is_taken = false;  // Not in the cache: allocated, or freed and still in use.
  bool is_freed = false;
  bool is_counted = false;
  size_t requested = 0;
  uint64_t serial = 0;  // Tells this allocation from later ones at the same address.
  std::vector<Use> uses{};
};

class BlockCache {
 public:
  explicit BlockCache(driver::Device& device) : device_(device), rules_(device.memory_rules()) {}

  // Null if no cached block fits and the driver has no more memory.
  Block* take(size_t bytes, c10::Stream stream);
  void put_back(Block* block);

  // The streams of the segments that are wholly free.
  std::vector<c10::Stream> streams_with_free_segments() const;
  // Returns those segments to the driver, except where their stream is still busy.
  void release_free_segments();

  // The statistics of allocations, as opposed to those of segments.
  void count_allocated(Block& block);
  void count_freed(const Block& block);

  c10::CachingDeviceAllocator::DeviceStats stats;

 private:
  struct BestFit {
    bool operator()(const Block* a, const Block* b) const {
      return std::tuple(a->stream.id(), a->is_small, a->size, a->data) <
             std::tuple(b->stream.id(), b->is_small, b->size, b->data);
    }
  };

  Block* add_segment(size_t size, bool is_small, c10::Stream stream);
  void insert_free(Block* block);
  void erase_free(Block* block);

  driver::Device& device_;
  const driver::MemoryRules rules_;
  std::set<Block*, BestFit> free_;  // Owns its blocks; a taken block belongs to the taker.
};

}  // namespace npu
