// What the allocator tells: statistics, history, snapshots, and why memory ran out.
#include "core/memory/allocator.h"
#include "core/runtime/errors.h"

namespace npu {
namespace {

using c10::CachingAllocator::format_size;

std::string out_of_memory_message(const MemoryAccount& account, size_t bytes, size_t free) {
  const size_t allocated = account.stats.allocated_bytes[0].current;
  const size_t active = account.stats.active_bytes[0].current;
  std::string message =
      concat("NPU out of memory. Tried to allocate ", format_size(bytes), " (NPU ",
             int{account.index}, "; ", format_size(account.total), " total capacity; ",
             format_size(allocated), " already allocated; ", format_size(active),
             " current active; ", format_size(free), " free; ");
  if (account.fraction() < 1) {
    message += concat(format_size(account.limit()), " allowed by the memory fraction; ");
  }
  message += concat(format_size(account.reserved()), " reserved in total by PyTorch).");
  const bool is_fragmented =
      static_cast<size_t>(account.stats.inactive_split_bytes[0].current) >= bytes;
  if (is_fragmented && !allocator_config().expandable_segments) {
    message +=
        " Enough is reserved, but in fragments: try "
        "PYTORCH_NPU_ALLOC_CONF=expandable_segments:True.";
  }
  return message;
}

}  // namespace

void Allocator::raise_out_of_memory(size_t bytes, c10::Stream stream, Context context, Lock& lock) {
  MemoryAccount& account = memory_of(stream.device_index()).account;
  const size_t free = account.device.memory_info().free;
  ++account.stats.num_ooms;
  account.record(TraceEntry::OOM, free, bytes, stream, {0, 0}, std::move(context));
  c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(bytes),
                                   account.stats.allocated_bytes[0].current, account.reserved(),
                                   stream.device());
  const std::string message = out_of_memory_message(account, bytes, free);
  lock.unlock();
  const bool wants_snapshot =
      allocator_config().oom_snapshot != AllocatorConfig::OomSnapshot::kNone;
  if (wants_snapshot && oom_reporter_.write_snapshot != nullptr) oom_reporter_.write_snapshot();
  raise(framework_error(Code::kMemory, message));
}

DeviceStats Allocator::getDeviceStats(DeviceIndex device) {
  device = checked_index(device);
  std::lock_guard lock(mutex_);
  DeviceStats stats = devices_[device] ? devices_[device]->account.stats : DeviceStats{};
  // Reading statistics must not be what fixes the settings. -1 stands for no limit.
  const bool is_configured = devices_[device] && devices_[device]->ordinary != nullptr;
  stats.max_split_size =
      is_configured ? static_cast<int64_t>(allocator_config().max_split_size) : -1;
  return stats;
}

void Allocator::resetAccumulatedStats(DeviceIndex device) {
  device = checked_index(device);
  std::lock_guard lock(mutex_);
  if (devices_[device]) devices_[device]->account.reset_accumulated();
}

void Allocator::resetPeakStats(DeviceIndex device) {
  device = checked_index(device);
  std::lock_guard lock(mutex_);
  if (devices_[device]) devices_[device]->account.reset_peaks();
}

std::pair<size_t, size_t> Allocator::getMemoryInfo(DeviceIndex device) {
  const driver::MemoryInfo info = open_device(device).memory_info();
  return {info.free, info.total};
}

void Allocator::record_history(const HistoryOptions& options, bool clear) {
  std::lock_guard lock(mutex_);
  has_started_history_ = true;
  history_ = options;
  // Never set to null, because a thread may have just read the level.
  if (options.capture_stack != nullptr) capture_stack_ = options.capture_stack;
  stacks_for_ = options.capture_stack != nullptr ? options.stacks_for : RecordContext::NEVER;
  for (const auto& memory : devices_) {
    if (!memory) continue;
    auto& trace = memory->account.trace;
    while (trace.size() > (clear ? 0 : options.max_entries)) trace.pop_front();
  }
}

void Allocator::start_history_for_oom_snapshots(const AllocatorConfig& config) {
  constexpr size_t kEntries = 1'000'000;  // A job that never runs out must not grow for ever.
  if (has_started_history_.load()) return;
  const bool with_history = config.oom_snapshot == AllocatorConfig::OomSnapshot::kWithHistory;
  record_history({.max_entries = with_history ? kEntries : 0,
                  .stacks_for = with_history ? RecordContext::ALLOC : RecordContext::STATE,
                  .capture_stack = oom_reporter_.capture_stack},
                 /*clear=*/false);
}

Allocator::Snapshot Allocator::snapshot(bool with_traces) {
  Snapshot snapshot;
  if (with_traces) snapshot.traces.resize(inventory().count);
  const Context context = with_traces ? capture_stack(RecordContext::ALLOC) : nullptr;
  std::lock_guard lock(mutex_);
  for (const auto& memory : devices_) {
    if (!memory) continue;
    for (const auto& [id, cache] : memory->pools) cache.describe(snapshot.segments);
    if (!with_traces) continue;
    MemoryAccount& account = memory->account;
    account.record(TraceEntry::SNAPSHOT, 0, account.stats.active_bytes[0].current,
                   default_stream(account.index), {0, 0}, context);
    snapshot.traces.at(account.index).assign(account.trace.begin(), account.trace.end());
  }
  std::ranges::sort(snapshot.segments, {}, &SegmentInfo::address);
  return snapshot;
}

}  // namespace npu
