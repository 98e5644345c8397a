// The caching allocator of all devices. One mutex guards it, and nothing waits while holding that.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "core/check/extent.h"
#include "core/memory/block_cache.h"

namespace npu {

class Allocator final : public c10::DeviceAllocator {
 public:
  // One stream's claim on one allocation, which can be given back.
  struct Claim {
    void* data;
    uint64_t serial;
    c10::Stream stream;
  };

  struct Snapshot {
    std::vector<SegmentInfo> segments;
    std::vector<std::vector<TraceEntry>> traces;  // By device.
  };

  // Where an allocation lies.
  struct Placement {
    std::byte* segment;
    size_t segment_size;
    bool is_expandable;
    c10::Stream stream;
  };

  // Tells an allocation from others at its address. Serial numbers grow, and routes have them too.
  struct Identity {
    uint64_t serial;
    c10::MempoolId_t pool;
  };

  // The allocations of a pool with serial numbers from `first` to `last`.
  struct Span {
    c10::MempoolId_t pool;
    uint64_t first, last;
  };

  // How the bindings take the snapshots that OOM_SNAPSHOT_ENABLE asks for.
  struct OomReporter {
    c10::CachingDeviceAllocator::CreateContextFn capture_stack = nullptr;
    void (*write_snapshot)() = nullptr;
  };

  c10::DataPtr allocate(size_t bytes) override;
  c10::DataPtr allocate(size_t bytes, c10::Stream stream);
  c10::DeleterFnPtr raw_deleter() const override;
  void copy_data(void* destination, const void* source, size_t bytes) const override;

  // A kernel's scratch memory. It shows in the statistics only if adopt() makes it an output.
  void* allocate_scratch(size_t bytes, c10::Stream stream);
  // Takes over scratch memory of the device. Empty if `data` is anything else.
  c10::DataPtr adopt(void* data, DeviceIndex device);
  // False if the memory is not ours.
  bool free(void* data, Context context = nullptr);

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override { claim(data, stream); }
  // As recordStream. Nothing if no claim is needed.
  std::optional<Claim> claim(const c10::DataPtr& data, c10::Stream stream);
  // Drops a claim because `waiter` now runs after the claimed work. That settles it only if
  // `waiter` is the stream that would reuse the memory.
  void settle(const Claim& claim, c10::Stream waiter, bool even_if_freed);
  // Drops all of a stream's claims.
  void erase_stream(const c10::DataPtr& data, c10::Stream stream);

  // Pools and limits, in allocator_pools.cpp.

  // Until end_routing, the pool serves the device's requests that `applies` accepts. That is called
  // under the mutex, on the thread that allocates. The latest route comes first.
  uint64_t begin_routing(DeviceIndex device, std::shared_ptr<MemoryPool> pool,
                         std::function<bool(c10::Stream)> applies);
  // The same for all requests of the calling thread.
  uint64_t route_this_thread(DeviceIndex device, std::shared_ptr<MemoryPool> pool);
  // Gives the latest serial number.
  uint64_t end_routing(uint64_t route);
  // Nothing unless an allocation that has not been freed starts there.
  std::optional<Identity> identify(const void* data);
  // Sends every ordinary request to the source, uncached. Only before the first allocation.
  void replace_source(MemorySource source);
  bool has_replaced_source();
  void set_fraction(DeviceIndex device, double fraction);
  double fraction(DeviceIndex device);
  void emptyCache(c10::MempoolId_t pool = {0, 0}) override;
  void unmap_spare_pieces();

  // Statistics and history, in allocator_reports.cpp.

  bool initialized() override { return is_initialized(); }
  DeviceStats getDeviceStats(DeviceIndex device) override;
  void resetAccumulatedStats(DeviceIndex device) override;
  void resetPeakStats(DeviceIndex device) override;
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override;
  void record_history(const HistoryOptions& options, bool clear);
  // With the traces, the snapshot is itself an entry in them.
  Snapshot snapshot(bool with_traces);
  void set_oom_reporter(OomReporter reporter) { oom_reporter_ = reporter; }
  // The caller's stack, if the history keeps it at this level. It may take the GIL.
  Context capture_stack(RecordContext level) const {
    return stacks_for_.load() < level ? nullptr : capture_stack_.load()();
  }

  // For sharing between processes, in allocator_sharing.cpp.

  std::optional<Placement> locate(const void* data);
  // Collects the streams recorded for another process's memory, which unwatch() returns.
  void watch(void* data, c10::Stream stream);
  std::vector<c10::Stream> unwatch(void* data);
  // Called without the mutex before more memory is taken or the cache is emptied.
  void set_collector(void (*collect)()) { collect_ = collect; }

  // For recovery, in allocator_safety.cpp. A byte is unsafe until it is marked or freed.

  void mark_all_unsafe(DeviceIndex device);
  void mark_safe(const void* data);
  void mark_safe(const Extent& extent);
  void mark_safe(const Span& span);
  bool is_safe(const Extent& extent);
  // Whether accesses must be reported to core/memory/safety.h, as they also must during any
  // capture.
  bool has_unsafe_memory() const;

 private:
  friend Allocator& allocator();
  friend MemoryPool;

  struct DeviceMemory {
    DeviceMemory(DeviceIndex index, const HistoryOptions& history) : account(index, history) {}

    MemoryAccount account;
    std::map<c10::MempoolId_t, BlockCache> pools;
    BlockCache* ordinary = nullptr;  // In `pools`, from the first ordinary request on.
  };

  struct Route {
    uint64_t serial;
    DeviceIndex device;
    std::shared_ptr<MemoryPool> pool;
    std::function<bool(c10::Stream)> applies;
  };

  struct StreamUses {
    int count = 0;
    std::vector<c10::Stream> streams;
  };

  using Lock = std::unique_lock<std::mutex>;

  Allocator();

  void* take(size_t bytes, c10::Stream stream, bool counted);
  void start_history_for_oom_snapshots(const AllocatorConfig& config);
  void abandon(c10::MempoolId_t pool);
  void empty(bool only_expandable);

  // These need the mutex, and the first three let go of it in between.
  Block* take_uncached(BlockRequest request, Lock& lock);
  void collect(Lock& lock);
  [[noreturn]] void raise_out_of_memory(size_t bytes, c10::Stream stream, Context context,
                                        Lock& lock);
  DeviceMemory& memory_of(DeviceIndex device);
  BlockCache& cache_for(const BlockRequest& request);
  Block* borrow_from_pools(const BlockRequest& request);
  void release_spare_memory(DeviceMemory& memory, bool only_expandable);
  Block* find(const void* data) const;
  void note_watched_use(void* data, c10::Stream stream);
  void forget_unsafe(const void* data);
  void put_back(Block* block);
  void reclaim_freed();

  std::mutex mutex_;
  std::array<std::unique_ptr<DeviceMemory>, kMaxDevices> devices_;
  ska::flat_hash_map<const void*, Block*> taken_;
  std::vector<Block*> freed_in_use_;
  uint64_t serial_ = 0;
  std::vector<Route> routes_;
  std::optional<MemorySource> source_;
  std::map<void*, StreamUses> watched_;
  std::unordered_map<const void*, ByteRanges> unsafe_;
  HistoryOptions history_;

  // Read without the mutex.
  std::atomic<RecordContext> stacks_for_{RecordContext::NEVER};
  std::atomic<c10::CachingDeviceAllocator::CreateContextFn> capture_stack_{nullptr};
  std::atomic<bool> has_started_history_{false};
  std::atomic<bool> has_unsafe_{false};
  std::atomic<void (*)()> collect_{nullptr};
  OomReporter oom_reporter_;  // Set when the bindings load.
};

Allocator& allocator();

// Once, after set_driver().
void register_allocator();

}  // namespace npu
