// Which pool serves a request, how much all of them may hold, and giving memory back.
#include <thread>

#include "core/memory/allocator.h"
#include "core/runtime/errors.h"

namespace npu {
namespace {

std::atomic<c10::CaptureId_t> pools_created{0};
std::mutex living_pools_mutex;
auto& living_pools = *new std::map<c10::MempoolId_t, std::weak_ptr<MemoryPool>>;

// A private pool keeps what it has for as long as it exists.
bool may_shrink(const BlockCache& cache) {
  return cache.is_abandoned || cache.options.id == c10::MempoolId_t{0, 0};
}

}  // namespace

c10::MempoolId_t MemoryPool::new_id() {
  return {0, ++pools_created};
}

std::shared_ptr<MemoryPool> MemoryPool::create(std::optional<MemorySource> source, bool use_on_oom,
                                               bool no_split) {
  return find_or_create(
      {.id = new_id(), .source = source, .use_on_oom = use_on_oom, .no_split = no_split});
}

std::shared_ptr<MemoryPool> MemoryPool::for_graph(c10::MempoolId_t id) {
  if (id.first != 0 || id.second > pools_created) {
    raise(framework_error(Code::kValue, "(", id.first, ", ", id.second, ") is not a memory pool. ",
                          "Pass graph_pool_handle(), another graph's pool() or a MemPool's id."));
  }
  auto pool = find_or_create({.id = id.second == 0 ? new_id() : id});
  if (pool->options().use_on_oom) {
    raise(framework_error(Code::kValue,
                          "A graph cannot use a MemPool with use_on_oom, which would ",
                          "lend out memory that replays write to."));
  }
  return pool;
}

std::shared_ptr<MemoryPool> MemoryPool::find_or_create(const PoolOptions& options) {
  std::lock_guard lock(living_pools_mutex);
  std::erase_if(living_pools, [](const auto& each) { return each.second.expired(); });
  std::shared_ptr<MemoryPool> pool = living_pools[options.id].lock();
  if (!pool) living_pools[options.id] = pool = std::shared_ptr<MemoryPool>(new MemoryPool(options));
  return pool;
}

MemoryPool::~MemoryPool() {
  try {
    if (!in_bad_fork()) allocator().abandon(options_.id);
  } catch (const Error& error) {
    TORCH_WARN("Could not free the memory of a pool: ", error.what());
  }
}

void Allocator::abandon(c10::MempoolId_t pool) {
  std::lock_guard lock(mutex_);
  reclaim_freed();
  for (const auto& memory : devices_) {
    if (!memory || !memory->pools.contains(pool)) continue;
    BlockCache& cache = memory->pools.at(pool);
    cache.is_abandoned = true;
    cache.release_spare_memory();
    if (cache.is_empty()) memory->pools.erase(pool);
  }
}

uint64_t Allocator::begin_routing(DeviceIndex device, std::shared_ptr<MemoryPool> pool,
                                  std::function<bool(c10::Stream)> applies) {
  std::lock_guard lock(mutex_);
  // Graphs may take up an id again, whose last tensors are still alive.
  if (const auto& memory = devices_[device]; memory && memory->pools.contains(pool->options().id)) {
    memory->pools.at(pool->options().id).is_abandoned = false;
  }
  routes_.insert(routes_.begin(), {++serial_, device, std::move(pool), std::move(applies)});
  return serial_;
}

uint64_t Allocator::route_this_thread(DeviceIndex device, std::shared_ptr<MemoryPool> pool) {
  return begin_routing(device, std::move(pool), [thread = std::this_thread::get_id()](c10::Stream) {
    return std::this_thread::get_id() == thread;
  });
}

uint64_t Allocator::end_routing(uint64_t route) {
  std::shared_ptr<MemoryPool> pool;  // Outlasts the lock, which its destructor takes.
  std::lock_guard lock(mutex_);
  if (const auto found = std::ranges::find(routes_, route, &Route::serial);
      found != routes_.end()) {
    pool = std::move(found->pool);
    routes_.erase(found);
  }
  return serial_;
}

std::optional<Allocator::Identity> Allocator::identify(const void* data) {
  std::lock_guard lock(mutex_);
  const Block* block = find(data);
  if (block == nullptr || block->is_freed) return std::nullopt;
  return Identity{block->serial, block->segment->cache->options.id};
}

BlockCache& Allocator::cache_for(const BlockRequest& request) {
  DeviceMemory& memory = *devices_[request.stream.device_index()];
  const auto cache_with = [&](const PoolOptions& options) -> BlockCache& {
    return memory.pools.try_emplace(options.id, memory.account, options).first->second;
  };
  for (const Route& route : routes_) {
    if (route.device == memory.account.index && route.applies(request.stream)) {
      return cache_with(route.pool->options());
    }
  }
  if (memory.ordinary == nullptr) {
    memory.ordinary =
        &cache_with({.source = source_, .is_caching = request.config.is_caching && !source_});
  }
  return *memory.ordinary;
}

Block* Allocator::borrow_from_pools(const BlockRequest& request) {
  DeviceMemory& memory = memory_of(request.stream.device_index());
  if (&cache_for(request) != memory.ordinary) return nullptr;
  for (auto& [id, cache] : memory.pools) {
    if (!cache.options.use_on_oom) continue;
    if (Block* block = cache.reuse(request)) return block;
  }
  return nullptr;
}

void Allocator::replace_source(MemorySource source) {
  std::lock_guard lock(mutex_);
  if (std::ranges::any_of(devices_,
                          [](const auto& memory) { return memory && memory->ordinary; })) {
    raise(framework_error(Code::kUnavailable,
                          "The allocator cannot be changed once it has been used. Call "
                          "change_current_allocator before the first NPU tensor is made, or give "
                          "the allocator to a MemPool."));
  }
  source_ = source;
}

bool Allocator::has_replaced_source() {
  std::lock_guard lock(mutex_);
  return source_.has_value();
}

void Allocator::set_fraction(DeviceIndex device, double fraction) {
  open_device(device);
  std::lock_guard lock(mutex_);
  memory_of(device).account.own_fraction = fraction;
}

double Allocator::fraction(DeviceIndex device) {
  const double configured = allocator_config().memory_fraction;
  std::lock_guard lock(mutex_);
  return devices_[device] ? devices_[device]->account.fraction() : configured;
}

void Allocator::emptyCache(c10::MempoolId_t) {
  empty(/*only_expandable=*/false);
}

void Allocator::unmap_spare_pieces() {
  if (!allocator_config().expandable_segments) {
    raise(framework_error(Code::kNotSupported,
                          "empty_virt_addr_cache needs expandable_segments:True in "
                          "PYTORCH_NPU_ALLOC_CONF. Call empty_cache instead."));
  }
  empty(/*only_expandable=*/true);
}

void Allocator::empty(bool only_expandable) {
  if (in_bad_fork()) return;
  Lock lock(mutex_);
  collect(lock);
  for (const auto& memory : devices_) {
    if (!memory) continue;
    std::vector<c10::Stream> streams;
    for (const auto& [id, cache] : memory->pools) {
      if (!may_shrink(cache)) continue;
      std::ranges::copy(cache.streams_with_spare_memory(), std::back_inserter(streams));
    }
    for (const Block* block : freed_in_use_) {
      // With no cache, memory that waits for its own stream is as good as spare.
      const BlockCache& cache = *block->segment->cache;
      if (&cache == memory->ordinary && !cache.options.is_caching) streams.push_back(block->stream);
    }
    lock.unlock();
    for (c10::Stream stream : streams) synchronize(stream);
    lock.lock();
    reclaim_freed();
    release_spare_memory(*memory, only_expandable);
  }
}

void Allocator::release_spare_memory(DeviceMemory& memory, bool only_expandable) {
  for (auto& [id, cache] : memory.pools) {
    if (may_shrink(cache)) cache.release_spare_memory(only_expandable);
  }
  std::erase_if(memory.pools, [](const auto& pool) {
    return pool.second.is_abandoned && pool.second.is_empty();
  });
}

}  // namespace npu
