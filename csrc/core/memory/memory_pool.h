// Memory that is kept apart from the ordinary cache, and memory that the user's functions supply.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

namespace npu {

// A pluggable allocator's functions. They are called under the allocator's mutex, with the stream's
// native handle, and `free` only once all queued work on the memory has ended.
struct MemorySource {
  void* (*allocate)(size_t bytes, int device, void* stream);
  void (*free)(void* memory, size_t bytes, int device, void* stream);
};

struct PoolOptions {
  c10::MempoolId_t id{0, 0};  // Zero for the ordinary cache.
  std::optional<MemorySource> source{};
  bool is_caching = true;
  bool use_on_oom = false;  // Lends its free blocks to ordinary requests that find no memory.
  bool no_split = false;
};

// A private pool. While it exists, its free blocks serve only it and never go back to the driver,
// so addresses that a captured graph has recorded stay valid.
class MemoryPool {
 public:
  static std::shared_ptr<MemoryPool> create(std::optional<MemorySource> source, bool use_on_oom,
                                            bool no_split);
  // An id for graphs to share. Its pool exists while one of them does.
  static c10::MempoolId_t new_id();
  // The pool with this id, or a new one for zero.
  static std::shared_ptr<MemoryPool> for_graph(c10::MempoolId_t id);

  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  // Never blocks. What is still in use goes back at a later emptying of the cache.
  ~MemoryPool();

  const PoolOptions& options() const { return options_; }

 private:
  explicit MemoryPool(const PoolOptions& options) : options_(options) {}
  static std::shared_ptr<MemoryPool> find_or_create(const PoolOptions& options);

  const PoolOptions options_;
};

}  // namespace npu
