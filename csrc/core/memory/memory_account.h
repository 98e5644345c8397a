// One device's statistics, limit and history, which all its pools share. Not thread-safe.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <bitset>
#include <deque>

#include "core/memory/allocator_config.h"
#include "core/memory/block.h"

namespace npu {

using c10::CachingDeviceAllocator::DeviceStats;
using c10::CachingDeviceAllocator::RecordContext;
using c10::CachingDeviceAllocator::SegmentInfo;
using c10::CachingDeviceAllocator::TraceEntry;

struct HistoryOptions {
  size_t max_entries = 0;  // Of each device's trace. Zero records none.
  RecordContext stacks_for = RecordContext::NEVER;
  c10::CachingDeviceAllocator::CreateContextFn capture_stack = nullptr;
  std::bitset<TraceEntry::OOM + 1> skipped{};
};

// Snapshots name a stream by its id, where PyTorch's structures have room for a pointer.
inline void* stream_label(c10::Stream stream) {
  return reinterpret_cast<void*>(stream.id());
}

// Takes no lock, so it never waits for an allocation.
int64_t allocated_bytes(DeviceIndex index);

class MemoryAccount {
 public:
  MemoryAccount(DeviceIndex index, const HistoryOptions& history);

  double fraction() const { return own_fraction.value_or(allocator_config().memory_fraction); }
  size_t limit() const { return static_cast<size_t>(fraction() * static_cast<double>(total)); }
  size_t reserved() const { return stats.reserved_bytes[0].current; }
  // Whether the memory fraction allows so many more reserved bytes.
  bool has_room(size_t bytes) const { return fraction() == 1 || reserved() + bytes <= limit(); }

  // An allocation's life. Blocks that were never counted, a kernel's scratch, leave no trace.
  void count_allocated(Block& block);
  void count_freed(const Block& block, Context context);
  void count_reusable(const Block& block);
  // `sign` is 1 or -1. The block is the whole segment, or the part that is mapped or unmapped.
  void count_segment(const Block& block, int sign);
  void count_reserved(const Block& block, int sign, const Context& context);
  void count_split(const Block& block, int sign);

  void reset_peaks();
  void reset_accumulated();

  void record(TraceEntry::Action action, size_t address, size_t size, c10::Stream stream,
              c10::MempoolId_t pool, Context context);

  const DeviceIndex index;
  driver::Device& device;
  const driver::MemoryRules rules;
  const size_t total;
  std::optional<double> own_fraction;
  DeviceStats stats;
  std::deque<TraceEntry> trace;

 private:
  void record(TraceEntry::Action action, const Block& block, size_t size, const Context& context);
  void report_to_profiler(const Block& block, int sign) const;
  void reset(void (c10::CachingAllocator::Stat::*reset)());

  const HistoryOptions& history_;
};

}  // namespace npu
