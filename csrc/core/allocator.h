// The caching allocator of all devices. One mutex guards it, and nothing waits while holding that.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "core/block_cache.h"

namespace npu {

class Allocator final : public c10::DeviceAllocator {
 public:
  // One stream's claim on one allocation, which can be given back.
  struct Claim {
    void* data;
    uint64_t serial;
    c10::Stream stream;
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
  bool free(void* data);

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override { claim(data, stream); }
  // As recordStream. Nothing if no claim is needed.
  std::optional<Claim> claim(const c10::DataPtr& data, c10::Stream stream);
  // Drops a claim because `waiter` now runs after the claimed work. That settles it only if
  // `waiter` is the stream that would reuse the memory.
  void settle(const Claim& claim, c10::Stream waiter, bool even_if_freed);
  // Drops all of a stream's claims.
  void erase_stream(const c10::DataPtr& data, c10::Stream stream);

  bool initialized() override { return is_initialized(); }
  void emptyCache(c10::MempoolId_t pool = {0, 0}) override;
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex device) override;
  void resetAccumulatedStats(DeviceIndex device) override;
  void resetPeakStats(DeviceIndex device) override;
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex device) override;

 private:
  friend Allocator& allocator();
  Allocator();

  void* take(size_t bytes, c10::Stream stream, bool counted);
  [[noreturn]] void raise_out_of_memory(size_t bytes, DeviceIndex device);
  void reset_stats(DeviceIndex device, void (c10::CachingAllocator::Stat::*reset)());

  // These need the mutex.
  BlockCache& cache(DeviceIndex device);
  Block* find(void* data) const;
  void put_back(Block* block);
  void reclaim_freed();

  std::mutex mutex_;
  std::array<std::unique_ptr<BlockCache>, kMaxDevices> caches_;
  ska::flat_hash_map<void*, Block*> taken_;
  std::vector<Block*> freed_in_use_;
  uint64_t serial_ = 0;
};

Allocator& allocator();

}  // namespace npu
