#include "core/memory/memory_account.h"

#include "core/check/findings.h"
#include "core/memory/block_cache.h"

namespace npu {
namespace {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;

std::array<std::atomic<int64_t>, kMaxDevices> allocated_by_device;

void change(Stat& stat, size_t amount, int sign) {
  sign > 0 ? stat.increase(amount) : stat.decrease(amount);
}

void change(StatArray& stat, const Block& block, size_t amount, int sign) {
  const StatType pool = block.is_small ? StatType::SMALL_POOL : StatType::LARGE_POOL;
  for (StatType type : {StatType::AGGREGATE, pool}) {
    change(stat[static_cast<size_t>(type)], amount, sign);
  }
}

void change(StatArray& count, StatArray& bytes, const Block& block, int sign) {
  change(count, block, 1, sign);
  change(bytes, block, block.size, sign);
}

}  // namespace

int64_t allocated_bytes(DeviceIndex index) {
  return allocated_by_device[index].load(std::memory_order_relaxed);
}

MemoryAccount::MemoryAccount(DeviceIndex index, const HistoryOptions& history)
    : index(index),
      device(open_device(index)),
      rules(device.memory_rules()),
      total(device.memory_info().total),
      history_(history) {}

void MemoryAccount::count_allocated(Block& block) {
  block.is_counted = true;
  change(stats.allocation, stats.allocated_bytes, block, +1);
  allocated_by_device[index].store(stats.allocated_bytes[0].current, std::memory_order_relaxed);
  if (findings::is_on()) findings::note_allocated(index, stats.allocated_bytes[0].current);
  change(stats.active, stats.active_bytes, block, +1);
  change(stats.requested_bytes, block, block.requested, +1);
  if (block.is_oversize) stats.oversize_allocations.increase(1);
  record(TraceEntry::ALLOC, block, block.requested, block.context);
  report_to_profiler(block, +1);
}

void MemoryAccount::count_freed(const Block& block, Context context) {
  if (!block.is_counted) return;
  change(stats.allocation, stats.allocated_bytes, block, -1);
  allocated_by_device[index].store(stats.allocated_bytes[0].current, std::memory_order_relaxed);
  if (block.is_oversize) stats.oversize_allocations.decrease(1);
  record(TraceEntry::FREE_REQUESTED, block, block.requested, context ? context : block.context);
  report_to_profiler(block, -1);
}

void MemoryAccount::count_reusable(const Block& block) {
  if (!block.is_counted) return;
  change(stats.active, stats.active_bytes, block, -1);
  change(stats.requested_bytes, block, block.requested, -1);
  record(TraceEntry::FREE_COMPLETED, block, block.requested, block.context);
}

void MemoryAccount::count_segment(const Block& block, int sign) {
  change(stats.segment, block, 1, sign);
  if (block.segment->is_oversize) change(stats.oversize_segments, 1, sign);
}

void MemoryAccount::count_reserved(const Block& block, int sign, const Context& context) {
  change(stats.reserved_bytes, block, block.size, sign);
  const size_t calls = block.segment->is_expandable() ? block.size / block.segment->piece : 1;
  (sign > 0 ? stats.num_device_alloc : stats.num_device_free) += static_cast<int64_t>(calls);
  const auto action = block.segment->is_expandable()
                          ? (sign > 0 ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP)
                          : (sign > 0 ? TraceEntry::SEGMENT_ALLOC : TraceEntry::SEGMENT_FREE);
  record(action, block, block.size, context);
}

void MemoryAccount::count_split(const Block& block, int sign) {
  // The free part of an expandable segment can be given back, so it is not stuck in this way.
  if (block.is_whole_segment() || block.segment->is_expandable()) return;
  change(stats.inactive_split, stats.inactive_split_bytes, block, sign);
}

void MemoryAccount::reset_peaks() {
  reset(&Stat::reset_peak);
}

void MemoryAccount::reset_accumulated() {
  reset(&Stat::reset_accumulated);
  stats.num_alloc_retries = stats.num_ooms = stats.num_oom_rejections = 0;
  stats.num_sync_all_streams = stats.num_device_alloc = stats.num_device_free = 0;
}

void MemoryAccount::reset(void (Stat::*reset)()) {
  for (auto* pools : {&stats.allocation, &stats.segment, &stats.active, &stats.inactive_split,
                      &stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes,
                      &stats.inactive_split_bytes, &stats.requested_bytes}) {
    for (Stat& stat : *pools) (stat.*reset)();
  }
  (stats.oversize_allocations.*reset)();
  (stats.oversize_segments.*reset)();
}

void MemoryAccount::record(TraceEntry::Action action, size_t address, size_t size,
                           c10::Stream stream, c10::MempoolId_t pool, Context context) {
  using namespace std::chrono;
  if (history_.max_entries == 0 || history_.skipped[action]) return;
  if (history_.stacks_for < RecordContext::ALLOC) context = nullptr;
  while (trace.size() >= history_.max_entries) trace.pop_front();
  trace.emplace_back(action, index, address, size, stream_label(stream), pool, 0,
                     std::move(context));
  trace.back().time_.t_ = floor<microseconds>(system_clock::now().time_since_epoch()).count();
}

void MemoryAccount::record(TraceEntry::Action action, const Block& block, size_t size,
                           const Context& context) {
  if (history_.max_entries == 0) return;
  record(action, reinterpret_cast<size_t>(block.data), size, block.stream,
         block.segment->cache->options.id, context);
}

void MemoryAccount::report_to_profiler(const Block& block, int sign) const {
  c10::reportMemoryUsageToProfiler(block.data, sign * static_cast<int64_t>(block.size),
                                   stats.allocated_bytes[0].current, reserved(), {kNpu, index});
}

}  // namespace npu
