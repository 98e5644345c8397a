#include "core/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "core/device.h"

namespace fake {
namespace {

constexpr u64 kChunk = 64 << 10;
constexpr int kNoAccess = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

std::map<const char*, std::shared_ptr<Region>>& regions() {
  static auto* all = new std::map<const char*, std::shared_ptr<Region>>;
  return *all;
}

std::shared_ptr<Region> region_at(const char* address) {
  auto next = regions().upper_bound(address);
  if (next == regions().begin()) return nullptr;
  auto& region = (--next)->second;
  return address < region->base + region->size ? region : nullptr;
}

bool is_reserved(const char* address) {
  auto next = reservations().upper_bound(const_cast<char*>(address));
  return next != reservations().begin() && address < (--next)->first + next->second->size;
}

// All ones is NaN in every float type, so reading it shows.
void fill_with_garbage(Region& region, u64 from, u64 to) {
  auto& untouched = region.backing->untouched;
  for (u64 chunk = from / kChunk; chunk < untouched.size() && chunk * kChunk < to; ++chunk) {
    if (!untouched[chunk]) continue;
    untouched[chunk] = false;
    memset(region.reservation->shadow(region.base + chunk * kChunk), 0xff,
           std::min(kChunk, region.size - chunk * kChunk));
  }
}

}  // namespace

Backing::Backing(int device, u64 size) : device(device), size(size) {
  static const int arena = memfd_create("cann-double", MFD_CLOEXEC);
  static u64 end = 0;
  if (device >= 0 && size > machine().memory - device_at(device).used) {
    fail(kOutOfMemory, "device %d has no room for %zu bytes", device, size);
  }
  fd = arena;
  offset = end;
  end += round_up(size, kChunk);
  if (ftruncate(fd, end) != 0) fail(kOutOfMemory, "ftruncate: %m");
  if (device < 0) return;
  device_at(device).used += size;
  untouched.assign(round_up(size, kChunk) / kChunk, true);
}

Backing::Backing(int pid, int their_fd, u64 offset, u64 size)
    : imported(true), offset(offset), size(size) {
  fd = open(format("/proc/%d/fd/%d", pid, their_fd).c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0) fail(kParameter, "the exporter, process %d, is gone", pid);
}

Backing::~Backing() {
  if (imported) {
    close(fd);
    return;
  }
  fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, round_up(size, kChunk));
  if (device >= 0) machine().devices[device].used -= size;
}

Reservation::Reservation(u64 size) : size(size), stride(round_up(size, kHugePage) + kHugePage) {
  if (size >> 46) fail(kOutOfMemory, "no address range of %zu bytes", size);
  mapping = static_cast<char*>(mmap(nullptr, 2 * stride, PROT_NONE, kNoAccess, -1, 0));
  if (mapping == MAP_FAILED) fail(kOutOfMemory, "no address range of %zu bytes", size);
  base = reinterpret_cast<char*>(round_up(reinterpret_cast<u64>(mapping), kHugePage));
}

Reservation::~Reservation() {
  munmap(mapping, 2 * stride);
}

Span resolve(const void* address, u64 size, Uses& uses) {
  REQUIRE(address, kParameter, "a buffer is null");
  REQUIRE(!(size >> 46), kParameter, "a buffer of %zu bytes is impossible", size);
  auto* start = static_cast<char*>(const_cast<void*>(address));
  auto first = region_at(start);
  if (!first) {
    REQUIRE(!is_reserved(start), kParameter, "%p is reserved but not mapped", address);
    return {start};
  }
  char* at = start;
  do {
    auto region = region_at(at);
    REQUIRE(region == first ||
                (region && first->reservation && region->reservation == first->reservation),
            kParameter, "%zu bytes at %p run past the end of their memory", size, address);
    if (region->backing) fill_with_garbage(*region, at - region->base, start + size - region->base);
    uses.push_back(region);
    at = region->base + region->size;
  } while (at < start + size);
  if (!first->reservation) return {start, -1, true};
  return {first->reservation->shadow(start), first->device};
}

void require_reachable(int device, int owner) {
  REQUIRE(owner == device || device_at(device).peers.count(owner), kParameter,
          "device %d has no peer access to the memory of device %d", device, owner);
}

char* device_memory(const void* address, u64 size, int device, Uses& uses) {
  Span span = resolve(address, size, uses);
  REQUIRE(span.device >= 0, kParameter, "%p is not device memory", address);
  require_reachable(device, span.device);
  return span.data;
}

char* allocate(Region::Kind kind, int device, std::shared_ptr<Backing> backing, u64 size) {
  auto range = std::make_shared<Reservation>(size);
  add_region({kind, range->base, size, device, range, backing});
  return range->base;
}

void add_region(Region region) {
  if (region.backing &&
      mmap(region.reservation->shadow(region.base), region.size, PROT_READ | PROT_WRITE,
           MAP_SHARED | MAP_FIXED, region.backing->fd, region.backing->offset) == MAP_FAILED) {
    fail(kOutOfMemory, "mmap: %m");
  }
  regions()[region.base] = std::make_shared<Region>(region);
}

void remove_region(const void* base, Region::Kind kind) {
  auto found = regions().find(static_cast<const char*>(base));
  REQUIRE(found != regions().end() && found->second->kind == kind, kParameter,
          "%p is not the start of memory that this call can release", base);
  REQUIRE(found->second.use_count() == 1, kParameter, "queued work still uses %p", base);
  Region& region = *found->second;
  if (kind == Region::kMapped) {
    mmap(region.reservation->shadow(base), region.size, PROT_NONE, kNoAccess | MAP_FIXED, -1, 0);
  }
  regions().erase(found);
}

bool overlaps_region(const void* address, u64 size) {
  auto* start = static_cast<const char*>(address);
  auto next = regions().lower_bound(start);
  return region_at(start) || (next != regions().end() && next->first < start + size);
}

void free_device_memory(int device) {
  std::erase_if(regions(), [&](const auto& entry) { return entry.second->device == device; });
}

std::map<char*, std::shared_ptr<Reservation>>& reservations() {
  static auto* all = new std::map<char*, std::shared_ptr<Reservation>>;
  return *all;
}

}  // namespace fake
