#include "core/pinned_memory.h"

#include <ATen/core/CachingHostAllocator.h>

#include "core/errors.h"
#include "core/event.h"
#include "core/registration.h"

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
  void allocate_host_memory(size_t bytes, void** memory) override {
    *memory = with_torch_errors([&] { return claim_driver().allocate_pinned(bytes); });
    std::lock_guard lock(mutex_);
    ends_.emplace(*memory, static_cast<std::byte*>(*memory) + bytes);
  }

  void free_block(at::HostBlock<c10::Stream>* block) override {
    std::lock_guard lock(mutex_);
    ends_.erase(block->ptr_);
    claim_driver().free_pinned(block->ptr_);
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
};

PinnedAllocator& instance() {
  static auto& allocator = *new PinnedAllocator;
  return allocator;
}

void free_pinned(void* block) {
  if (!in_bad_fork()) instance().free(block);
}

}  // namespace

c10::Allocator& pinned_allocator() {
  return instance();
}

bool is_pinned(const void* data) {
  return !in_bad_fork() && instance().impl_->contains(data);
}

bool record_pinned_use(const c10::DataPtr& data, c10::Stream stream) {
  return instance().record_event(data.get(), data.get_context(), stream);
}

void register_pinned_allocator() {
  at::setHostAllocator(kNpu, &instance());
}

}  // namespace npu
