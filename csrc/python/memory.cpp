#include <ATen/core/CachingHostAllocator.h>

#include "core/memory/allocator.h"
#include "core/memory/ipc_memory.h"
#include "core/memory/registered_memory.h"
#include "core/runtime/errors.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using namespace py::literals;

py::dict as_dict(const Stat& stat) {
  return py::dict("current"_a = stat.current, "peak"_a = stat.peak, "allocated"_a = stat.allocated,
                  "freed"_a = stat.freed);
}

py::dict as_dict(const StatArray& pools) {
  return py::dict("all"_a = as_dict(pools[0]), "small_pool"_a = as_dict(pools[1]),
                  "large_pool"_a = as_dict(pools[2]));
}

py::dict as_dict(const c10::CachingAllocator::DurationStat& time) {
  return py::dict("total"_a = time.total, "max"_a = time.max, "min"_a = time.min,
                  "count"_a = time.count, "avg"_a = time.count == 0 ? 0 : time.total / time.count);
}

py::dict device_stats(int64_t index) {
  const DeviceStats stats = allocator().getDeviceStats(checked_index(index));
  py::dict result;
  for (const auto& [name, pools] : {std::pair("allocation", &stats.allocation),
                                    {"segment", &stats.segment},
                                    {"active", &stats.active},
                                    {"inactive_split", &stats.inactive_split},
                                    {"allocated_bytes", &stats.allocated_bytes},
                                    {"reserved_bytes", &stats.reserved_bytes},
                                    {"active_bytes", &stats.active_bytes},
                                    {"inactive_split_bytes", &stats.inactive_split_bytes},
                                    {"requested_bytes", &stats.requested_bytes}}) {
    result[name] = as_dict(*pools);
  }
  result["oversize_allocations"] = as_dict(stats.oversize_allocations);
  result["oversize_segments"] = as_dict(stats.oversize_segments);
  for (const auto& [name, count] : {std::pair("num_alloc_retries", stats.num_alloc_retries),
                                    {"num_ooms", stats.num_ooms},
                                    {"num_oom_rejections", stats.num_oom_rejections},
                                    {"max_split_size", stats.max_split_size},
                                    {"num_sync_all_streams", stats.num_sync_all_streams},
                                    {"num_device_alloc", stats.num_device_alloc},
                                    {"num_device_free", stats.num_device_free}}) {
    result[name] = count;
  }
  return result;
}

py::dict host_stats() {
  const at::HostStats stats = at::getHostAllocator(kNpu)->get_stats();
  py::dict result;
  result["allocations"] = as_dict(stats.allocations);
  result["allocated_bytes"] = as_dict(stats.allocated_bytes);
  result["active_requests"] = as_dict(stats.active_requests);
  result["active_bytes"] = as_dict(stats.active_bytes);
  result["host_alloc_time"] = as_dict(stats.host_alloc_time);
  result["host_free_time"] = as_dict(stats.host_free_time);
  result["num_host_alloc"] = stats.num_host_alloc;
  result["num_host_free"] = stats.num_host_free;
  return result;
}

using FunctionAddresses = std::pair<uintptr_t, uintptr_t>;

MemorySource source_at(FunctionAddresses functions) {
  return {reinterpret_cast<decltype(MemorySource::allocate)>(functions.first),
          reinterpret_cast<decltype(MemorySource::free)>(functions.second)};
}

struct PoolHandle {
  std::shared_ptr<MemoryPool> pool;
};

void bind_pools(py::module_& module) {
  py::class_<PoolHandle>(module, "Pool")
      .def(py::init([](std::optional<FunctionAddresses> functions, bool use_on_oom, bool no_split) {
        const auto source = functions ? std::optional(source_at(*functions)) : std::nullopt;
        return PoolHandle{MemoryPool::create(source, use_on_oom, no_split)};
      }))
      .def("id", [](const PoolHandle& self) { return self.pool->options().id; })
      .def("use_count", [](const PoolHandle& self) { return self.pool.use_count(); })
      .def("route_this_thread", [](const PoolHandle& self, int64_t index) {
        return allocator().route_this_thread(checked_index(index), self.pool);
      });
  module.def("end_routing", [](uint64_t route) { allocator().end_routing(route); });
  module.def("replace_source",
             [](FunctionAddresses functions) { allocator().replace_source(source_at(functions)); });
  module.def("has_replaced_source", [] { return allocator().has_replaced_source(); });
}

// A torch.Event gets its backend at its first record. The caller gives one that is new.
Event& backend_of(py::handle event, int64_t index) {
  c10::Event& generic = event_of(event);
  generic.record(current_stream(checked_index(index)));
  return *static_cast<Event*>(generic.eventId());
}

// With a slot, what CUDA's messages call the reference counter.
struct Counter {
  FileAddress ref_counts;
  uint64_t serial;
};

// These keep the GIL, because finding a storage that Python knows may need it.
void bind_sharing(py::module_& module) {
  module.def("share_storage", [](const c10::Storage& storage) {
    const SharedStorage shared = share_storage(storage);
    return std::tuple(shared.device, py::bytes(shared.key), shared.bytes, shared.offset,
                      py::bytes(to_handle(Counter{shared.ref_counts, shared.entry.serial})),
                      shared.entry.slot);
  });
  module.def("receive_storage", [](int64_t device, const std::string& key, uint64_t bytes,
                                   uint64_t offset, const std::string& counter, uint32_t slot) {
    const auto [ref_counts, serial] = from_handle<Counter>(counter);
    return receive_storage({ref_counts, {slot, serial}, key, offset, bytes, device});
  });
  module.def("decline_storage", [](const std::string& counter, uint32_t slot) {
    const auto [ref_counts, serial] = from_handle<Counter>(counter);
    decline_storage(ref_counts, {slot, serial});
  });
  module.def("collect_shared", collect_shared_memory);
  module.def("share_event",
             [](py::handle event, int64_t index) { backend_of(event, index).share(); });
  module.def("import_event", [](py::handle event, int64_t index, const std::string& handle) {
    backend_of(event, index).import_handle(handle);
  });
  module.def("export_event", [](py::handle event) {
    return py::bytes(static_cast<Event*>(event_of(event).eventId())->export_handle());
  });
}

}  // namespace

void bind_memory(py::module_& module) {
  module.def("stats", device_stats);
  module.def("host_stats", host_stats);
  module.def("empty_host_cache", [] { at::getHostAllocator(kNpu)->empty_cache(); }, WithoutGil());
  module.def("reset_peak_host_stats", [] { at::getHostAllocator(kNpu)->reset_peak_stats(); });
  module.def("reset_accumulated_host_stats",
             [] { at::getHostAllocator(kNpu)->reset_accumulated_stats(); });
  module.def(
      "register_host",
      [](uintptr_t start, size_t bytes) {
        return register_host_memory(reinterpret_cast<void*>(start), bytes);
      },
      WithoutGil());
  module.def(
      "unregister_host",
      [](uintptr_t start) { return unregister_host_memory(reinterpret_cast<void*>(start)); },
      WithoutGil());
  module.def("fraction", [](int64_t index) { return allocator().fraction(checked_index(index)); });
  module.def("set_fraction", [](int64_t index, double fraction) {
    allocator().set_fraction(checked_index(index), fraction);
  });
  module.def("set_settings", set_allocator_settings);
  module.def("unmap_spare_pieces", [] { allocator().unmap_spare_pieces(); }, WithoutGil());
  bind_pools(module);
  bind_sharing(module);
}

}  // namespace npu::python
