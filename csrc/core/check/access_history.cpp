#include "core/check/access_history.h"

#include <c10/core/AllocatorConfig.h>

#include <ranges>

namespace npu::sanitizer {

void AccessHistory::allocate(const void* data, size_t bytes, c10::Stream stream, const void* pool,
                             HasEnded precedes_stream) {
  const auto* begin = static_cast<const std::byte*>(data);
  Region region{begin + bytes, stream, pool};
  const auto is_small = [](size_t size) { return size <= c10::CachingAllocator::kSmallSize; };
  std::erase_if(freed_early_[stream], [&](const std::byte* start) {
    const auto found = regions_.find(start);
    if (found == regions_.end() || !found->second.is_freed || found->second.stream != stream)
      return true;
    const size_t size = found->second.end - start;
    const bool could_serve =
        found->second.pool == pool && bytes <= size && is_small(bytes) == is_small(size);
    bool is_settled = true;
    for (const AccessPointer& access : found->second.inherited) {
      if (precedes_stream(access->epoch)) continue;
      is_settled = false;
      if (could_serve) region.inherit(access);
    }
    return is_settled;
  });
  insert(begin, std::move(region));
}

void AccessHistory::allocate_pinned(const void* data, size_t bytes) {
  const auto* begin = static_cast<const std::byte*>(data);
  if (find(data) == nullptr) insert(begin, {begin + bytes, std::nullopt});
}

void AccessHistory::insert(const std::byte* begin, Region region) {
  auto old = regions_.upper_bound(begin);
  if (old != regions_.begin() && std::prev(old)->second.end > begin) --old;
  while (old != regions_.end() && old->first < region.end) {
    // Another stream can get the address only through the driver.
    if (old->second.stream == region.stream) {
      for (const AccessPointer& access : old->second.inherited) region.inherit(access);
    }
    if (old->second.end > region.end) {
      regions_.emplace(region.end, old->second);
      if (old->second.stream) freed_early_[*old->second.stream].insert(region.end);
    }
    old->second.end = begin;
    old = old->first < begin ? std::next(old) : regions_.erase(old);
  }
  regions_.emplace(begin, std::move(region));
}

void AccessHistory::free(const void* data, HasEnded has_ended) {
  const auto found = regions_.find(static_cast<const std::byte*>(data));
  if (found == regions_.end()) return;
  Region& region = found->second;
  for (const auto& [stream, sequence] : std::exchange(region.by_stream, {})) {
    region.inherit(sequence.accesses.back());
  }
  std::erase_if(region.inherited, [&](const auto& access) { return has_ended(access->epoch); });
  region.is_freed = true;
  if (region.inherited.empty()) return void(regions_.erase(found));
  freed_early_[*region.stream].insert(found->first);
}

void AccessHistory::free_pinned(const Extent& memory) {
  regions_.erase(regions_.lower_bound(memory.first_byte()),
                 regions_.lower_bound(memory.first_byte() + memory.item_size));
}

bool AccessHistory::is_pinned(const void* data) {
  const Region* region = find(data);
  return region != nullptr && !region->stream;
}

std::optional<Conflict> AccessHistory::find_conflict(const Operand& operand, HasEnded has_ended) {
  const Region* region = find(operand.extent.first_byte());
  if (region == nullptr) return std::nullopt;
  for (const auto& [stream, sequence] : region->by_stream) {
    for (const AccessPointer& earlier : std::views::reverse(sequence.accesses)) {
      if (has_ended(earlier->epoch)) break;
      if ((operand.is_written || earlier->operand.is_written) &&
          operand.extent.overlaps(earlier->operand.extent)) {
        return Conflict{earlier};
      }
    }
  }
  for (const AccessPointer& earlier : region->inherited) {
    if (!has_ended(earlier->epoch)) return Conflict{earlier, region->stream};
  }
  return std::nullopt;
}

void AccessHistory::add(AccessPointer access, HasEnded has_ended_for_all) {
  Region* region = find(access->operand.extent.first_byte());
  if (region == nullptr) return;
  Sequence& sequence = region->by_stream[access->epoch.stream];
  if (sequence.accesses.size() >= sequence.compact_at) sequence.compact(has_ended_for_all);
  sequence.accesses.push_back(std::move(access));
}

// Whoever is ordered after the last of some equal accesses is ordered after them all.
void AccessHistory::Sequence::compact(HasEnded has_ended_for_all) {
  std::set<std::reference_wrapper<const Operand>, std::less<Operand>> seen;
  std::vector<AccessPointer> kept;
  for (const AccessPointer& access : std::views::reverse(accesses)) {
    if (has_ended_for_all(access->epoch)) break;
    if (seen.insert(access->operand).second) kept.push_back(access);
  }
  accesses.assign(kept.rbegin(), kept.rend());
  compact_at = 2 * accesses.size() + 16;
}

void AccessHistory::Region::inherit(const AccessPointer& access) {
  for (AccessPointer& known : inherited) {
    if (known->epoch.stream != access->epoch.stream) continue;
    if (known->epoch.time <= access->epoch.time) known = access;
    return;
  }
  inherited.push_back(access);
}

AccessHistory::Region* AccessHistory::find(const void* data) {
  const auto next = regions_.upper_bound(static_cast<const std::byte*>(data));
  if (next == regions_.begin()) return nullptr;
  Region& region = std::prev(next)->second;
  return data < region.end && !region.is_freed ? &region : nullptr;
}

}  // namespace npu::sanitizer
