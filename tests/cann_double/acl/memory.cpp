// Allocation, copies, fills and virtual memory.
#include <cstring>
#include <thread>

#include "core/device.h"

namespace fake {
namespace {

struct PhysicalProperties {
  int handle_type;
  int allocation_type;
  int memory_attribute;
  u32 device;
  int location_type;
  u64 reserved;
};

struct Physical : Object {
  static constexpr auto kName = "physical memory handle";
  std::shared_ptr<Backing> backing;
};

u64 granularity(const PhysicalProperties* properties) {
  const auto& given = DEREF(properties);
  REQUIRE(given.handle_type == 0 && given.allocation_type == 0 && given.location_type == 1 &&
              (given.memory_attribute == 4 || given.memory_attribute == 10),
          kParameter, "the properties do not describe huge pages on a device");
  REQUIRE(given.reserved == 0, kParameter, "the reserved field is not 0");
  device_at(given.device);
  return given.memory_attribute == 10 ? 1 << 30 : kHugePage;
}

void allocate_padded(void** pointer, size_t size, int policy, u64 padding) {
  int device = current_context()->device;
  REQUIRE(pointer && size, kParameter, "a null result or an allocation of zero bytes");
  REQUIRE(policy >= 0 && policy <= 7, kParameter, "there is no policy %d", policy);
  if (size > machine().memory)
    fail(kOutOfMemory, "device %d has no room for %zu bytes", device, size);
  if (double seconds = number_setting("CANN_DOUBLE_SECONDS_PER_GIB", 0) * size / (1 << 30)) {
    Unlocked unlocked;
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  }
  size = round_up(size, 32) + (machine().is_950 ? 0 : padding);
  *pointer = allocate(Region::kAllocated, device, std::make_shared<Backing>(device, size), size);
}

void release(void* pointer, Region::Kind kind) {
  current_context();
  remove_region(pointer, kind);
}

struct Copy {
  Copy(void* destination, size_t capacity, const void* source, size_t size) {
    REQUIRE(size <= capacity, kParameter, "%zu bytes do not fit into %zu", size, capacity);
    to = resolve(destination, size, task.uses);
    from = resolve(source, size, task.uses);
    task.run = [to = to.data, from = from.data, size](Stream&) {
      Unlocked unlocked;
      memmove(to, from, size);
    };
  }

  void require_reachable_from(int device) const {
    for (int owner : {to.device, from.device}) {
      if (owner >= 0) require_reachable(device, owner);
    }
  }

  Span to, from;
  Task task;
};

Task fill_task(void* pointer, size_t capacity, int value, size_t size) {
  REQUIRE(size <= capacity, kParameter, "%zu bytes do not fit into %zu", size, capacity);
  Task task;
  Span span = resolve(pointer, size, task.uses);
  REQUIRE(span.device >= 0 || span.pinned, kParameter, "%p is not memory of the runtime", pointer);
  if (span.device >= 0) require_reachable(current_context()->device, span.device);
  task.run = [=](Stream&) {
    Unlocked unlocked;
    memset(span.data, value, size);
  };
  return task;
}

}  // namespace

API aclrtMalloc(void** pointer, size_t size, int policy) {
  return serve(__func__, [&] { allocate_padded(pointer, size, policy, 32); });
}

API aclrtMallocAlign32(void** pointer, size_t size, int policy) {
  return serve(__func__, [&] { allocate_padded(pointer, size, policy, 0); });
}

API aclrtFree(void* pointer) {
  return serve(__func__, [&] { release(pointer, Region::kAllocated); });
}

API aclrtGetMemInfo(int attribute, size_t* free, size_t* total) {
  return serve(__func__, [&] {
    u64 used = device_at(current_context()->device).used;
    REQUIRE(attribute == 0 || attribute == 1, kParameter, "there is no memory kind %d", attribute);
    DEREF(total) = attribute == 1 ? machine().memory : 0;
    DEREF(free) = attribute == 1 ? machine().memory - used : 0;
  });
}

API aclrtMallocHost(void** pointer, size_t size) {
  return serve(__func__, [&] {
    current_context();
    REQUIRE(pointer && size, kParameter, "a null result or an allocation of zero bytes");
    if (size >> 40 || posix_memalign(pointer, 64, size))
      fail(kOutOfMemory, "the host has no room for %zu bytes", size);
    memset(*pointer, 0xff, std::min<size_t>(size, 1 << 20));
    add_region({Region::kPinned, static_cast<char*>(*pointer), size});
  });
}

API aclrtFreeHost(void* pointer) {
  return serve(__func__, [&] {
    release(pointer, Region::kPinned);
    free(pointer);
  });
}

API aclrtHostRegisterV2(void* pointer, u64 size, u32 flags) {
  return serve(__func__, [&] {
    current_context();
    REQUIRE(pointer && size, kParameter, "the range is empty");
    REQUIRE(flags && !(flags & ~0x10000002u), kParameter, "the flags %#x are not known", flags);
    REQUIRE(!overlaps_region(pointer, size), kParameter, "the runtime knows %p already", pointer);
    add_region({Region::kRegistered, static_cast<char*>(pointer), size});
  });
}

API aclrtHostUnregister(void* pointer) {
  return serve(__func__, [&] { release(pointer, Region::kRegistered); });
}

API aclrtMemcpy(void* destination, size_t capacity, const void* source, size_t size, int) {
  return serve(__func__, [&] {
    forbid_blocking_during_capture();
    auto context = current_context();
    if (size == 0) return;
    Copy copy(destination, capacity, source, size);
    if (copy.to.device >= 0 && copy.from.device >= 0 && copy.to.device != copy.from.device) {
      copy.require_reachable_from(context->device);
    }
    copy.task.run(*context->default_stream);
    note("blocks=1");
  });
}

API aclrtMemcpyAsync(void* destination, size_t capacity, const void* source, size_t size, int kind,
                     Handle handle) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    if (size == 0) return;
    Copy copy(destination, capacity, source, size);
    int actual = (copy.to.device >= 0) + 2 * (copy.from.device >= 0);
    REQUIRE(kind != 0 && actual != 0, kUnsupported, "an asynchronous copy from host to host");
    REQUIRE(kind == actual || kind == 4, kParameter, "the kind is %d, but the pointers make it %d",
            kind, actual);
    copy.require_reachable_from(stream->context->device);
    bool pageable = actual != 3 && !copy.to.pinned && !copy.from.pinned;
    if (pageable) {
      forbid_blocking_during_capture();
      stream->forbid_capture();
    }
    stream->enqueue(std::move(copy.task));
    if (pageable) stream->synchronize();
    note(pageable ? "blocks=1" : "");
  });
}

API aclrtMemset(void* pointer, size_t capacity, int value, size_t size) {
  return serve(__func__, [&] {
    forbid_blocking_during_capture();
    fill_task(pointer, capacity, value, size).run(*own_stream(nullptr));
  });
}

API aclrtMemsetAsync(void* pointer, size_t capacity, int value, size_t size, Handle stream) {
  return serve(__func__, [&] {
    own_stream(stream)->enqueue(fill_task(pointer, capacity, value, size));
    note();
  });
}

API aclrtReserveMemAddress(void** pointer, size_t size, size_t alignment, void* hint, u64 flags) {
  return serve(__func__, [&] {
    current_context();
    REQUIRE(pointer && size, kParameter, "a null result or a range of zero bytes");
    REQUIRE(!alignment && !hint && flags <= 1, kParameter, "a reserved argument is not 0");
    auto range = std::make_shared<Reservation>(size);
    reservations()[range->base] = range;
    *pointer = range->base;
  });
}

API aclrtReleaseMemAddress(void* pointer) {
  return serve(__func__, [&] {
    current_context();
    auto found = reservations().find(static_cast<char*>(pointer));
    REQUIRE(found != reservations().end(), kParameter, "%p starts no reserved range", pointer);
    REQUIRE(!overlaps_region(pointer, found->second->size), kParameter,
            "the range is still mapped");
    reservations().erase(found);
  });
}

API aclrtMemGetAllocationGranularity(const PhysicalProperties* properties, int option,
                                     size_t* size) {
  return serve(__func__, [&] {
    REQUIRE(option == 0 || option == 1, kParameter, "there is no option %d", option);
    DEREF(size) = granularity(properties);
  });
}

API aclrtMallocPhysical(Handle* handle, size_t size, const PhysicalProperties* properties,
                        u64 flags) {
  return serve(__func__, [&] {
    current_context();
    REQUIRE(flags == 0, kParameter, "the reserved flags are not 0");
    REQUIRE(size && size % granularity(properties) == 0, kParameter,
            "%zu bytes are not a whole number of pages", size);
    auto physical = std::make_shared<Physical>();
    physical->backing = std::make_shared<Backing>(properties->device, size);
    DEREF(handle) = publish(physical);
  });
}

API aclrtFreePhysical(Handle handle) {
  return serve(__func__, [&] {
    current_context();
    retire(find<Physical>(handle)->handle);
  });
}

API aclrtMapMem(void* pointer, size_t size, size_t offset, Handle handle, u64 flags) {
  return serve(__func__, [&] {
    current_context();
    auto backing = find<Physical>(handle)->backing;
    auto* start = static_cast<char*>(pointer);
    REQUIRE(!offset && !flags, kParameter, "a reserved argument is not 0");
    REQUIRE(size == backing->size, kParameter, "a map covers the handle's %zu bytes, not %zu",
            backing->size, size);
    REQUIRE(reinterpret_cast<u64>(start) % kHugePage == 0, kUnaligned,
            "%p is not on a page boundary", pointer);
    auto next = reservations().upper_bound(start);
    auto range = next == reservations().begin() ? nullptr : (--next)->second;
    REQUIRE(range && start + size <= range->base + range->size, kParameter,
            "the range is not reserved");
    REQUIRE(!overlaps_region(start, size), kParameter, "the range is mapped already");
    REQUIRE(range->device < 0 || range->device == backing->device, kParameter,
            "the range holds memory of device %d", range->device);
    range->device = backing->device;
    add_region({Region::kMapped, start, size, backing->device, range, backing});
  });
}

API aclrtUnmapMem(void* pointer) {
  return serve(__func__, [&] { release(pointer, Region::kMapped); });
}

}  // namespace fake
