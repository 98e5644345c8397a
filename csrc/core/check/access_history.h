// What streams have done to each allocation, and to the memory's earlier owners. It has no lock.
#pragma once

#include <c10/core/Stream.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <set>

#include "core/check/call_stack.h"
#include "core/check/extent.h"
#include "core/check/vector_clock.h"

namespace npu::sanitizer {

struct Operand {
  Extent extent;
  bool is_written;
  std::string name;

  auto operator<=>(const Operand&) const = default;
};

struct Operation {
  std::string name;
  std::optional<c10::Stream> stream;  // Nothing if the host does it.
  const CallStack* stack;
  bool has_work_object = false;  // An asynchronous collective, on its group's stream.
};

struct AccessRecord {
  Operation operation;
  Operand operand;
  Epoch epoch;
};
using AccessPointer = std::shared_ptr<const AccessRecord>;

struct Conflict {
  AccessPointer earlier;
  // Set if that access was to a tensor that has been freed: the stream that reuses its memory.
  std::optional<c10::Stream> reused_by{};
};

class AccessHistory {
 public:
  // Whether something that happened then is known to have ended.
  using HasEnded = c10::function_ref<bool(Epoch)>;

  // Freed memory passes its accesses on to whichever allocation of the same stream gets it. If
  // another stream made one, it goes to all allocations that could have got it: a card's allocator
  // sees other requests than the host driver's, and would choose otherwise.
  void allocate(const void* data, size_t bytes, c10::Stream stream, const void* pool,
                HasEnded precedes_stream);
  void allocate_pinned(const void* data, size_t bytes);
  void free(const void* data, HasEnded has_ended);
  void free_pinned(const Extent& memory);
  bool is_pinned(const void* data);

  // Memory that was never allocated here, such as another process's, has no conflicts.
  std::optional<Conflict> find_conflict(const Operand& operand, HasEnded has_ended);
  void add(AccessPointer access, HasEnded has_ended_for_all);

 private:
  // One stream's accesses to one allocation, from the oldest.
  struct Sequence {
    void compact(HasEnded has_ended_for_all);

    std::vector<AccessPointer> accesses;
    size_t compact_at = 0;
  };

  struct Region {
    void inherit(const AccessPointer& access);

    const std::byte* end;
    std::optional<c10::Stream> stream;  // Pinned memory has none.
    const void* pool = nullptr;
    bool is_freed = false;
    std::map<size_t, Sequence> by_stream{};
    std::vector<AccessPointer> inherited{};  // Each stream's last access under earlier owners.
  };

  Region* find(const void* data);
  void insert(const std::byte* begin, Region region);

  std::map<const std::byte*, Region> regions_;  // By their starts. They do not overlap.
  // By stream, the freed regions whose accesses may not all precede it.
  std::unordered_map<c10::Stream, std::set<const std::byte*>> freed_early_;
};

}  // namespace npu::sanitizer
