// Expandable segments. A range of addresses is backed only where blocks lie, so that freed
// neighbours merge and serve a larger request, where separate segments never could.
// A gap is a block that is not mapped. It consists of whole pieces, and is in no free list.
#include <c10/core/AllocatorConfig.h>

#include "core/memory/block_cache.h"
#include "util/round_up.h"

namespace npu {
namespace {

// The default stream's large blocks get addresses for the whole device. Other ranges get this
// share of it, because a driver's addresses are finite too. A full range is followed by another.
constexpr size_t kSideRangesPerDevice = 16;

// Holes are left alone until more is mapped than the peak demand and this share of it.
constexpr size_t kDemandPerSlack = 20;

// What must be mapped for `size` bytes to start at this block. Nothing if they do not fit there.
std::optional<size_t> bytes_to_map(const Block* block, size_t size) {
  size_t cost = 0;
  for (; block != nullptr && !block->is_taken; block = block->next) {
    if (!block->is_mapped) cost += std::min(block->size, round_up(size, block->segment->piece));
    if (block->size >= size) return cost;
    size -= block->size;
  }
  return std::nullopt;
}

}  // namespace

Block* BlockCache::expand(const BlockRequest& request) {
  Block* block = nullptr;
  size_t least_cost = SIZE_MAX;
  for (const auto& [start, segment] : segments_) {
    if (kind_of(segment.first) != kind_of(request)) continue;
    for (Block* place = segment.first; place != nullptr; place = place->next) {
      if (const auto cost = bytes_to_map(place, request.size); cost && *cost < least_cost) {
        block = place;
        least_cost = *cost;
      }
    }
  }
  if (block == nullptr && (block = add_range(request)) == nullptr) return nullptr;

  const size_t cost = *bytes_to_map(block, request.size);
  if (request.size <= account.limit()) unmap_holes(*block, request.size, cost);
  bool fits = account.has_room(cost) && cost <= account.device.memory_info().free;
  while (fits && (!block->is_mapped || block->size < request.size)) {
    Block* gap = block->is_mapped ? block->next : block;
    const size_t missing = request.size - (block->is_mapped ? block->size : 0);
    const size_t bytes = std::min(gap->size, round_up(missing, gap->segment->piece));
    Block* mapped = map(gap, bytes, request.context);
    fits = mapped != nullptr;
    if (fits) block = mapped;
  }
  if (!fits) {
    release_if_unmapped(block);
    return nullptr;
  }
  erase_free(block);
  return block;
}

Block* BlockCache::add_range(const BlockRequest& request) {
  const AllocatorConfig& config = request.config;
  const size_t large_piece = config.piece_size > 0 ? config.piece_size : account.rules.usual_piece;
  const size_t piece =
      round_up(request.is_small ? c10::CachingAllocator::kSmallBuffer : large_piece,
               account.rules.granularity);
  const bool is_main = !request.is_small && request.stream.id() == 0 && options.id.second == 0;
  const size_t usual = is_main ? account.total : account.total / kSideRangesPerDevice;
  for (const size_t wanted : {std::max(usual, request.size), request.size}) {
    const size_t size = round_up(wanted, piece);
    if (void* data = account.device.reserve(size)) return add_segment(data, size, piece, request);
  }
  return nullptr;
}

// Maps the start of a gap, and returns the free block that it has become part of.
Block* BlockCache::map(Block* gap, size_t bytes, const Context& context) {
  const size_t piece = gap->segment->piece;
  // A card unmaps only what it mapped in one call, so each piece is a call of its own.
  for (size_t done = 0; done < bytes; done += piece) {
    if (account.device.map(gap->data + done, piece)) continue;
    while (done > 0) account.device.unmap(gap->data + (done -= piece));
    return nullptr;
  }
  if (bytes < gap->size) gap->split(bytes);
  mapped_ += bytes;
  gap->is_mapped = true;
  account.count_reserved(*gap, +1, context);
  return merge_and_insert(gap);
}

// The offset in the block of the first piece that lies wholly in it, and the size of all such.
std::pair<size_t, size_t> BlockCache::whole_pieces(const Block& block) {
  const size_t piece = block.segment->piece;
  const size_t offset = block.data - block.segment->data;
  const size_t lead = round_up(offset, piece) - offset;
  return {lead, block.size < lead ? 0 : (block.size - lead) / piece * piece};
}

// Pays for `cost` more bytes at `place` with the memory under holes that are too small to serve.
// Growing tensors leave many. Mapping again is slow, so this stops soon after demand stops growing.
void BlockCache::unmap_holes(const Block& place, size_t size, size_t cost) {
  const size_t demand = std::max(peak_taken_, taken_ + size);
  const size_t goal = demand + demand / kDemandPerSlack;
  const bool is_private = options.id != c10::MempoolId_t{0, 0};
  if (is_private || mapped_ + cost <= goal || unmapped_since_peak_ > peak_taken_) return;
  for (Block* hole : spare_blocks()) {
    const bool touches = hole->segment == place.segment && hole->data < place.data + size &&
                         hole->data + hole->size >= place.data;
    if (touches || kind_of(hole) != kind_of(&place)) continue;
    if (mapped_ + cost <= goal || !driver_stream(hole->stream).query()) break;
    erase_free(hole);
    unmapped_since_peak_ += unmap_whole_pieces(hole, mapped_ + cost - goal);
  }
}

// Unmaps the block's pieces, or as many as cover `wanted`, and returns their size.
size_t BlockCache::unmap_whole_pieces(Block* block, size_t wanted) {
  auto [lead, bytes] = whole_pieces(*block);
  if (wanted < bytes) bytes = round_up(wanted, block->segment->piece);
  mapped_ -= bytes;
  if (lead > 0) {
    block = block->split(lead);
    insert_free(block->previous);
  }
  if (bytes < block->size) insert_free(block->split(bytes));
  for (size_t done = 0; done < bytes; done += block->segment->piece) {
    account.device.unmap(block->data + done);
  }
  block->is_mapped = false;
  account.count_reserved(*block, -1, nullptr);
  if (block->next != nullptr && !block->next->is_mapped) block->absorb_next();
  if (block->previous != nullptr && !block->previous->is_mapped) {
    block = block->previous;
    block->absorb_next();
  }
  release_if_unmapped(block);
  return bytes;
}

void BlockCache::release_if_unmapped(Block* gap) {
  if (gap->is_mapped || !gap->is_whole_segment()) return;
  account.device.release(gap->data);
  erase_segment(gap);
}

}  // namespace npu
