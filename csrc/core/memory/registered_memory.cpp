#include "core/memory/registered_memory.h"

#include <ATen/Context.h>

#include <map>
#include <mutex>
#include <unordered_set>

#include "core/check/sanitizer.h"
#include "core/runtime/device.h"
#include "core/runtime/errors.h"
#include "core/runtime/stream.h"

namespace npu {
namespace {

struct RegisteredRanges {
  struct Range {
    uintptr_t end;
    std::unordered_set<c10::Stream> streams;
  };

  // The one that overlaps these bytes, or the last if several do.
  auto find(const void* data, size_t bytes) {
    const auto start = reinterpret_cast<uintptr_t>(data);
    const auto next = by_start.lower_bound(start + bytes);
    const bool overlaps = next != by_start.begin() && start < std::prev(next)->second.end;
    return overlaps ? std::prev(next) : by_start.end();
  }

  std::mutex mutex;
  std::map<uintptr_t, Range> by_start;
};

RegisteredRanges& registered_ranges() {
  static auto& ranges = *new RegisteredRanges;
  return ranges;
}

}  // namespace

bool register_host_memory(void* start, size_t bytes) {
  check_not_forked();
  at::globalContext().lazyInitDevice(kNpu);  // Until then PyTorch takes nothing for pinned.
  driver::Driver& chosen = claim_driver();
  RegisteredRanges& ranges = registered_ranges();
  const std::lock_guard lock(ranges.mutex);
  if (ranges.find(start, bytes) != ranges.by_start.end()) return false;
  with_torch_errors([&] { chosen.register_pinned(start, bytes); });
  const auto address = reinterpret_cast<uintptr_t>(start);
  ranges.by_start[address].end = address + bytes;
  return true;
}

bool unregister_host_memory(void* start) {
  check_not_forked();
  RegisteredRanges& ranges = registered_ranges();
  const auto address = reinterpret_cast<uintptr_t>(start);
  std::unique_lock lock(ranges.mutex);
  if (!ranges.by_start.contains(address)) return false;
  const auto streams = ranges.by_start.at(address).streams;
  // A wait may be interrupted, and the range must then still be there.
  lock.unlock();
  for (const c10::Stream stream : streams) synchronize(stream);
  lock.lock();
  const auto range = ranges.by_start.extract(address);
  if (!range) return false;
  if (sanitizer::is_on()) sanitizer::note_pinned_free(start, range.mapped().end - address);
  with_torch_errors([&] { claim_driver().unregister_pinned(start); });
  return true;
}

bool is_registered(const void* data) {
  RegisteredRanges& ranges = registered_ranges();
  const std::lock_guard lock(ranges.mutex);
  return ranges.find(data, 1) != ranges.by_start.end();
}

bool record_registered_use(const void* data, size_t bytes, c10::Stream stream) {
  RegisteredRanges& ranges = registered_ranges();
  const auto start = reinterpret_cast<uintptr_t>(data);
  const std::lock_guard lock(ranges.mutex);
  const auto found = ranges.find(data, 1);
  if (found == ranges.by_start.end() || start + bytes > found->second.end) return false;
  found->second.streams.insert(stream);
  return true;
}

}  // namespace npu
