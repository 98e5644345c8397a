// Device memory. The addresses that callers get are inaccessible; the bytes live in a shadow range
// behind them, mapped from one sparse memfd, which other processes can open for IPC.
#pragma once

#include <map>
#include <vector>

#include "core/call.h"

namespace fake {

constexpr u64 kPage = 4096;
constexpr u64 kHugePage = 2 << 20;

// A piece of the memfd. It counts against `device`, unless that is -1.
struct Backing {
  Backing(int device, u64 size);
  Backing(int pid, int fd, u64 offset, u64 size);  // A piece of another process's.
  Backing(const Backing&) = delete;
  ~Backing();

  int fd;
  int device = -1;
  bool imported = false;
  u64 offset;
  u64 size;
  std::vector<bool> untouched;  // Chunks that get their garbage when first used.
};

struct Reservation {
  explicit Reservation(u64 size);
  Reservation(const Reservation&) = delete;
  ~Reservation();

  char* shadow(const void* address) const {
    return static_cast<char*>(const_cast<void*>(address)) + stride;
  }

  char* mapping;
  char* base;
  u64 size;
  u64 stride;
  int device = -1;
};

// What one call allocated, mapped or registered.
struct Region {
  enum Kind { kAllocated, kMapped, kImported, kPinned, kRegistered } kind;
  char* base;
  u64 size;
  int device = -1;
  std::shared_ptr<Reservation> reservation = nullptr;
  std::shared_ptr<Backing> backing = nullptr;
};
// Queued work holds the regions that it uses, which is how freeing them is noticed.
using Uses = std::vector<std::shared_ptr<Region>>;

struct Span {
  char* data = nullptr;  // What the double itself reads and writes.
  int device = -1;       // -1 for host memory.
  bool pinned = false;
};

// Refuses a range that starts in memory of the runtime and does not lie wholly in it.
Span resolve(const void* address, u64 size, Uses& uses);
// Also refuses anything but memory that `device` can reach.
char* device_memory(const void* address, u64 size, int device, Uses& uses);
void require_reachable(int device, int owner);

char* allocate(Region::Kind kind, int device, std::shared_ptr<Backing> backing, u64 size);
void add_region(Region region);
void remove_region(const void* base, Region::Kind kind);
bool overlaps_region(const void* address, u64 size);
void free_device_memory(int device);
// The ranges of aclrtReserveMemAddress, by base.
std::map<char*, std::shared_ptr<Reservation>>& reservations();

}  // namespace fake
