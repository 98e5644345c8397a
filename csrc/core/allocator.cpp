#include "core/allocator.h"

#include <pthread.h>

#include "core/errors.h"
#include "core/registration.h"

namespace npu {
namespace {

using c10::CachingAllocator::format_size;
using c10::CachingAllocator::Stat;

void free_block(void* data) {
  allocator().free(data);
}

c10::DataPtr own(void* data, DeviceIndex device) {
  return {data, data, free_block, c10::Device(kNpu, device)};
}

}  // namespace

Allocator& allocator() {
  static auto& instance = *new Allocator;  // Tensors may outlive static destructors.
  return instance;
}

Allocator::Allocator() {
  // A forked child frees the tensors that it inherits, so it must not inherit a held mutex.
  const auto unlock = [] { allocator().mutex_.unlock(); };
  pthread_atfork([] { allocator().mutex_.lock(); }, unlock, unlock);
}

c10::DataPtr Allocator::allocate(size_t bytes) {
  return allocate(bytes, current_stream(-1));
}

c10::DataPtr Allocator::allocate(size_t bytes, c10::Stream stream) {
  check_not_forked();
  return own(bytes == 0 ? nullptr : take(bytes, stream, /*counted=*/true), stream.device_index());
}

void* Allocator::allocate_scratch(size_t bytes, c10::Stream stream) {
  return take(bytes, stream, /*counted=*/false);
}

void* Allocator::take(size_t bytes, c10::Stream stream, bool counted) {
  const DeviceIndex device = stream.device_index();
  open_device(device);
  for (const bool is_retry : {false, true}) {
    if (is_retry) synchronize_device(device);
    std::lock_guard lock(mutex_);
    BlockCache& blocks = cache(device);
    reclaim_freed();
    if (is_retry) {
      ++blocks.stats.num_alloc_retries;
      blocks.release_free_segments();
    }
    if (Block* block = blocks.take(bytes, stream)) {
      block->serial = ++serial_;
      taken_.emplace(block->data, block);
      if (counted) blocks.count_allocated(*block);
      return block->data;
    }
  }
  raise_out_of_memory(bytes, device);
}

void Allocator::raise_out_of_memory(size_t bytes, DeviceIndex device) {
  const auto [free, total] = getMemoryInfo(device);
  std::lock_guard lock(mutex_);
  auto& stats = cache(device).stats;
  ++stats.num_ooms;
  raise(framework_error(Code::kMemory, "NPU out of memory. Tried to allocate ", format_size(bytes),
                        " (NPU ", int{device}, "; ", format_size(total), " total capacity; ",
                        format_size(stats.allocated_bytes[0].current), " already allocated; ",
                        format_size(free), " free; ", format_size(stats.reserved_bytes[0].current),
                        " reserved in total by PyTorch)."));
}

c10::DataPtr Allocator::adopt(void* data, DeviceIndex device) {
  std::lock_guard lock(mutex_);
  Block* block = find(data);
  if (block == nullptr || block->is_counted || block->stream.device_index() != device) return {};
  cache(device).count_allocated(*block);
  return own(data, device);
}

bool Allocator::free(void* data) {
  std::lock_guard lock(mutex_);
  Block* block = find(data);
  if (block == nullptr || in_bad_fork()) return block != nullptr;
  cache(block->stream.device_index()).count_freed(*block);
  if (block->uses.empty()) {
    put_back(block);
  } else {
    block->is_freed = true;
    for (Block::Use& use : block->uses) use.reached.emplace(use.stream);
    freed_in_use_.push_back(block);
  }
  return true;
}

c10::DeleterFnPtr Allocator::raw_deleter() const {
  return free_block;
}

void Allocator::copy_data(void* destination, const void* source, size_t bytes) const {
  driver_stream(current_stream(-1))
      .copy(destination, source, bytes, driver::CopyKind::kDeviceToDevice);
}

std::optional<Allocator::Claim> Allocator::claim(const c10::DataPtr& data, c10::Stream stream) {
  driver_stream(stream);  // Fails here if it is no stream of ours, and not in a destructor later.
  std::lock_guard lock(mutex_);
  Block* block = find(data.get());
  if (block == nullptr || block->stream == stream) return std::nullopt;
  const auto use = std::ranges::find(block->uses, stream, &Block::Use::stream);
  if (use == block->uses.end()) {
    block->uses.push_back({stream, 1, std::nullopt});
  } else {
    ++use->claims;
  }
  return Claim{block->data, block->serial, stream};
}

void Allocator::settle(const Claim& claim, c10::Stream waiter, bool even_if_freed) {
  std::lock_guard lock(mutex_);
  Block* block = find(claim.data);
  if (block == nullptr || block->serial != claim.serial || block->stream != waiter) return;
  if (block->is_freed && !even_if_freed) return;
  const auto use = std::ranges::find(block->uses, claim.stream, &Block::Use::stream);
  if (use != block->uses.end() && --use->claims == 0) block->uses.erase(use);
  if (block->is_freed) reclaim_freed();
}

void Allocator::erase_stream(const c10::DataPtr& data, c10::Stream stream) {
  std::lock_guard lock(mutex_);
  if (Block* block = find(data.get())) {
    std::erase_if(block->uses, [&](const Block::Use& use) { return use.stream == stream; });
  }
}

void Allocator::emptyCache(c10::MempoolId_t) {
  for (DeviceIndex device = 0; device < kMaxDevices; ++device) {
    if (!is_open(device)) continue;
    std::unique_lock lock(mutex_);
    reclaim_freed();
    const std::vector<c10::Stream> streams = cache(device).streams_with_free_segments();
    lock.unlock();
    for (c10::Stream stream : streams) synchronize(stream);
    lock.lock();
    reclaim_freed();
    cache(device).release_free_segments();
  }
}

c10::CachingDeviceAllocator::DeviceStats Allocator::getDeviceStats(DeviceIndex device) {
  device = checked_index(device);
  std::lock_guard lock(mutex_);
  return caches_[device] ? caches_[device]->stats : c10::CachingDeviceAllocator::DeviceStats{};
}

void Allocator::resetAccumulatedStats(DeviceIndex device) {
  device = checked_index(device);
  reset_stats(device, &Stat::reset_accumulated);
  std::lock_guard lock(mutex_);
  if (!caches_[device]) return;
  auto& stats = caches_[device]->stats;
  stats.num_alloc_retries = stats.num_ooms = stats.num_device_alloc = stats.num_device_free = 0;
}

void Allocator::resetPeakStats(DeviceIndex device) {
  reset_stats(checked_index(device), &Stat::reset_peak);
}

void Allocator::reset_stats(DeviceIndex device, void (Stat::*reset)()) {
  std::lock_guard lock(mutex_);
  if (!caches_[device]) return;
  auto& stats = caches_[device]->stats;
  for (auto* pools : {&stats.allocation, &stats.segment, &stats.active, &stats.inactive_split,
                      &stats.allocated_bytes, &stats.reserved_bytes, &stats.active_bytes,
                      &stats.inactive_split_bytes, &stats.requested_bytes}) {
    for (Stat& stat : *pools) (stat.*reset)();
  }
}

std::pair<size_t, size_t> Allocator::getMemoryInfo(DeviceIndex device) {
  const driver::MemoryInfo info = open_device(device).memory_info();
  return {info.free, info.total};
}

BlockCache& Allocator::cache(DeviceIndex device) {
  if (!caches_[device]) caches_[device] = std::make_unique<BlockCache>(open_device(device));
  return *caches_[device];
}

Block* Allocator::find(void* data) const {
  const auto found = taken_.find(data);
  return found == taken_.end() ? nullptr : found->second;
}

void Allocator::put_back(Block* block) {
  taken_.erase(block->data);
  cache(block->stream.device_index()).put_back(block);
}

void Allocator::reclaim_freed() {
  std::erase_if(freed_in_use_, [&](Block* block) {
    std::erase_if(block->uses, [](const Block::Use& use) { return use.reached->query(); });
    if (!block->uses.empty()) return false;
    put_back(block);
    return true;
  });
}

void register_allocator() {
  c10::SetAllocator(kNpu, &allocator());
}

}  // namespace npu
