#include "core/memory/allocator.h"

#include <c10/core/AllocatorConfig.h>
#include <pthread.h>

#include "core/check/findings.h"
#include "core/runtime/errors.h"
#include "core/runtime/stream_capture.h"

namespace npu {
namespace {

constexpr size_t kLargestRequest = size_t{1} << 60;

void free_block(void* data) {
  Allocator& owner = allocator();
  owner.free(data, owner.capture_stack(RecordContext::ALL));
}

c10::DataPtr own(void* data, DeviceIndex device) {
  return {data, data, free_block, c10::Device(kNpu, device)};
}

BlockCache& cache_of(const Block* block) {
  return *block->segment->cache;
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
  open_device(stream.device_index());
  const AllocatorConfig& config = allocator_config();
  if (config.oom_snapshot != AllocatorConfig::OomSnapshot::kNone) {
    start_history_for_oom_snapshots(config);
  }
  Context context = capture_stack(RecordContext::STATE);
  if (counted && findings::is_on() && sanitizer::checks_this_thread())
    current_call_stack();  // For a peak.

  Lock lock(mutex_);
  MemoryAccount& account = memory_of(stream.device_index()).account;
  const size_t size = config.rounded(std::min(bytes, kLargestRequest) + account.rules.padding);
  const bool is_small = size <= c10::CachingAllocator::kSmallSize;
  const BlockRequest request{size, stream, is_small, config.expandable_segments, config, context};
  if (!config.reclaims_lazily) reclaim_freed();
  Block* block = cache_for(request).reuse(request);
  if (block == nullptr) block = take_uncached(request, lock);
  if (block == nullptr) raise_out_of_memory(bytes, stream, std::move(context), lock);

  block->requested = bytes;
  block->serial = ++serial_;
  block->context = std::move(context);
  taken_.emplace(block->data, block);
  if (sanitizer::is_on()) sanitizer::note_allocation(block->data, bytes, stream, &cache_of(block));
  if (counted) account.count_allocated(*block);
  return block->data;
}

// Tries the remedies in the order of their cost.
Block* Allocator::take_uncached(BlockRequest request, Lock& lock) {
  const AllocatorConfig& config = request.config;
  const DeviceIndex device = request.stream.device_index();
  DeviceMemory& memory = memory_of(device);
  MemoryAccount& account = memory.account;

  collect(lock);
  if (Block* block = cache_for(request).reuse(request)) return block;
  if (config.garbage_collection_threshold > 0 && memory.ordinary != nullptr) {
    const auto threshold = static_cast<size_t>(config.garbage_collection_threshold *
                                               static_cast<double>(account.limit()));
    memory.ordinary->release_oldest_segments(threshold - std::min(threshold, request.size));
  }
  if (Block* block = cache_for(request).grow(request)) return block;
  if (Block* block = borrow_from_pools(request)) return block;
  if (config.rejects_over_limit && !account.has_room(request.size)) {
    ++account.stats.num_oom_rejections;
    return nullptr;
  }

  lock.unlock();
  synchronize_device(device);
  lock.lock();
  collect(lock);
  ++account.stats.num_sync_all_streams;
  ++account.stats.num_alloc_retries;
  release_spare_memory(memory, /*only_expandable=*/false);
  const auto reuse_or_grow = [&] {
    BlockCache& cache = cache_for(request);
    Block* block = cache.reuse(request);
    return block != nullptr ? block : cache.grow(request);
  };
  Block* block = reuse_or_grow();
  // What is left may be less than a piece, and still enough.
  if (block == nullptr && std::exchange(request.is_expandable, false)) block = reuse_or_grow();
  return block;
}

void Allocator::collect(Lock& lock) {
  if (const auto collector = collect_.load()) {
    lock.unlock();
    collector();
    lock.lock();
  }
  reclaim_freed();
}

c10::DataPtr Allocator::adopt(void* data, DeviceIndex device) {
  std::lock_guard lock(mutex_);
  Block* block = find(data);
  if (block == nullptr || block->is_counted || block->stream.device_index() != device) return {};
  cache_of(block).account.count_allocated(*block);
  return own(data, device);
}

bool Allocator::free(void* data, Context context) {
  std::lock_guard lock(mutex_);
  Block* block = find(data);
  if (block == nullptr || in_bad_fork()) return block != nullptr;
  BlockCache& cache = cache_of(block);
  cache.account.count_freed(*block, std::move(context));
  if (sanitizer::is_on()) {
    c10::SmallVector<c10::Stream, 4> recorded;
    for (const Block::Use& use : block->uses) recorded.push_back(use.stream);
    sanitizer::note_free(data, recorded);
  }
  // The driver's free waits for nothing, so without a cache the block's own stream must catch up.
  if (!cache.options.is_caching && !driver_stream(block->stream).query()) {
    block->uses.push_back({block->stream, 1, std::nullopt});
  }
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
  enqueue_copy(current_stream(-1), destination, source, bytes, driver::CopyKind::kDeviceToDevice);
}

std::optional<Allocator::Claim> Allocator::claim(const c10::DataPtr& data, c10::Stream stream) {
  driver_stream(stream);  // Fails here if it is no stream of ours, and not in a destructor later.
  std::lock_guard lock(mutex_);
  Block* block = find(data.get());
  if (block == nullptr) note_watched_use(data.get(), stream);
  // A replayed collective names memory of its graph's pool, which may have been freed long ago.
  if (block == nullptr || block->is_freed || block->stream == stream) return std::nullopt;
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
  // A freed block that is not cached goes to the driver, which the waiter's order does not bind.
  if (block->is_freed && !(even_if_freed && cache_of(block).options.is_caching)) return;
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

Allocator::DeviceMemory& Allocator::memory_of(DeviceIndex device) {
  if (!devices_[device]) devices_[device] = std::make_unique<DeviceMemory>(device, history_);
  return *devices_[device];
}

Block* Allocator::find(const void* data) const {
  const auto found = taken_.find(data);
  return found == taken_.end() ? nullptr : found->second;
}

void Allocator::put_back(Block* block) {
  taken_.erase(block->data);
  if (!unsafe_.empty()) forget_unsafe(block->data);
  cache_of(block).put_back(block);
}

void Allocator::reclaim_freed() {
  std::erase_if(freed_in_use_, [&](Block* block) {
    // Within a capture nothing tells when the other stream is done, so the block waits for its end.
    std::erase_if(block->uses, [](const Block::Use& use) {
      return !use.reached->is_in_capture() && use.reached->query();
    });
    if (!block->uses.empty()) return false;
    put_back(block);
    return true;
  });
}

void register_allocator() {
  c10::SetAllocator(kNpu, &allocator());
  follow_torch_allocator_settings();
}

}  // namespace npu
