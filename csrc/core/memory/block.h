// What cached memory is made of: segments from the driver, cut into blocks.
#pragma once

#include <c10/core/Allocator.h>

#include "core/runtime/event.h"

namespace npu {

class BlockCache;
struct Block;

// The stack of whoever caused something, while history is being recorded.
using Context = std::shared_ptr<c10::GatheredContext>;

// One allocation of the driver or, if expandable, a range of addresses that is backed in pieces.
struct Segment {
  BlockCache* cache;
  std::byte* data;
  size_t size;
  size_t piece;  // Zero unless expandable.
  Context context;
  Block* first = nullptr;  // Owns the list of blocks.
  uint64_t last_use = 0;
  bool is_oversize = false;

  bool is_expandable() const { return piece != 0; }
};

struct Block {
  // A stream's claim, which outlasts a free until that stream has caught up.
  struct Use {
    c10::Stream stream;
    uint64_t claims;
    std::optional<Event> reached;  // Recorded when the block is freed.
  };

  Segment* segment;
  std::byte* data;
  size_t size;
  c10::Stream stream;  // This and `is_small` are the same throughout a segment.
  bool is_small;
  bool is_mapped = true;
  Block* previous = nullptr;
  Block* next = nullptr;

  bool is_taken = false;  // Not in the cache: allocated, or freed and still in use.
  bool is_freed = false;
  bool is_counted = false;
  bool is_oversize = false;
  size_t requested = 0;
  uint64_t serial = 0;  // Tells this allocation from later ones at the same address.
  Context context{};
  std::vector<Use> uses{};

  bool is_free() const { return is_mapped && !is_taken; }
  bool is_whole_segment() const { return previous == nullptr && next == nullptr; }

  // Keeps so many bytes, and returns the rest as a new block.
  Block* split(size_t kept) {
    next = new Block{segment, data + kept, size - kept, stream, is_small, is_mapped, this, next};
    if (next->next != nullptr) next->next->previous = next;
    size = kept;
    return next;
  }

  void absorb_next() {
    const std::unique_ptr<Block> absorbed(next);
    size += absorbed->size;
    next = absorbed->next;
    if (next != nullptr) next->previous = this;
  }
};

}  // namespace npu
