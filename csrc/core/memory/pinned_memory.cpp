#include "core/memory/pinned_memory.h"

#include <ATen/core/CachingHostAllocator.h>

#include "core/memory/allocator_config.h"
#include "core/memory/registered_memory.h"
#include "core/runtime/errors.h"
#include "core/runtime/event.h"

namespace npu {
namespace {

class PinnedCache final : public at::CachingHostAllocatorImpl<c10::Stream, Event> {
 public:
  bool contains(const void* data) const {
    std::lock_guard lock(mutex_);
    const auto next = ends_.upper_bound(data);
    return next != ends_.begin() && data < std::prev(next)->second;
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    std::memcpy(destination, source, bytes);
  }

 private:
  using PinnedBlock = at::HostBlock<c10::Stream>;

  bool pinned_use_background_threads() override {
    return allocator_config().pinned_use_background_threads;
  }
  size_t pinned_max_round_threshold() const override {
    return allocator_config().pinned_max_round_threshold;
  }
  size_t pinned_max_cached_size() const override {
    return allocator_config().pinned_max_cached_size;
  }

  // The inherited one takes any block of the bucket. Where sizes are not rounded up to a power of
  // two, that block may be too small.
  PinnedBlock* get_free_block(size_t bytes, BlockPool& pool) override {
    const size_t bucket = size_index(bytes);
    auto& [mutex, blocks] = pool.free_list_[bucket];
    std::lock_guard lock(mutex);
    const auto fit = std::find_if(blocks.rbegin(), blocks.rend(),
                                  [&](const PinnedBlock* block) { return block->size_ >= bytes; });
    if (fit == blocks.rend()) return nullptr;
    PinnedBlock* block = *fit;
    blocks.erase(std::next(fit).base());
    block->allocated_ = true;
    stats_.active_bucket_stats[bucket].increase(1);
    stats_.active_bytes_bucket_stats[bucket].increase(block->size_);
    return block;
  }

  void allocate_host_memory(size_t bytes, void** memory) override {
    timed(stats_.host_alloc_time, [&] { *memory = claim_driver().allocate_pinned(bytes); });
    std::lock_guard lock(mutex_);
    ends_.emplace(*memory, static_cast<std::byte*>(*memory) + bytes);
  }

  void free_block(PinnedBlock* block) override {
    std::lock_guard lock(mutex_);
    ends_.erase(block->ptr_);
    timed(stats_.host_free_time, [&] { claim_driver().free_pinned(block->ptr_); });
  }

  void timed(at::DurationStat& microseconds, auto call_driver) {
    const auto start = std::chrono::steady_clock::now();
    with_torch_errors(call_driver);
    const auto elapsed = std::chrono::steady_clock::now() - start;
    std::lock_guard lock(stats_.timing_mutex_);
    microseconds.increase(elapsed / std::chrono::microseconds(1));
  }

  void record_stream(std::optional<std::vector<Event>>& events, c10::Stream stream) override {
    events->emplace_back(stream);
  }
  bool query_event(Event& event) override { return event.query(); }

  mutable std::mutex mutex_;
  std::map<const void*, const void*> ends_;  // Of each block, by its start.
};

void free_pinned(void* block);

struct PinnedAllocator final : at::CachingHostAllocatorInterface<PinnedCache, free_pinned> {
  c10::DataPtr allocate(size_t bytes) override {
    check_not_forked();
    return CachingHostAllocatorInterface::allocate(bytes);
  }

  void empty_cache() override {
    if (!in_bad_fork()) CachingHostAllocatorInterface::empty_cache();
  }
};

PinnedAllocator& instance() {
  static auto& allocator = *new PinnedAllocator;
  return allocator;
}

void free_pinned(void* block) {
  if (in_bad_fork()) return;
  if (block != nullptr && sanitizer::is_on()) {
    const auto& freed = *static_cast<at::HostBlock<c10::Stream>*>(block);
    sanitizer::note_pinned_free(freed.ptr_, freed.size_);
  }
  instance().free(block);
}

}  // namespace

c10::Allocator& pinned_allocator() {
  return instance();
}

bool is_pinned(const void* data) {
  return !in_bad_fork() && (instance().impl_->contains(data) || is_registered(data));
}

bool record_pinned_use(const c10::Storage& storage, c10::Stream stream) {
  const c10::DataPtr& data = storage.data_ptr();
  return instance().record_event(data.get(), data.get_context(), stream) ||
         record_registered_use(data.get(), storage.nbytes(), stream);
}

void register_pinned_allocator() {
  at::setHostAllocator(kNpu, &instance());
}

}  // namespace npu
