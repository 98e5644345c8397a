// The memory that a graph's steps name. Most of it is not the graph's, so each replay first checks
// that it is still there, and does for it what an operator does about unsafe tensors.
#pragma once

#include <set>

#include "core/memory/allocator.h"
#include "core/memory/safety.h"

namespace npu {

class GraphMemory {
 public:
  // While capturing, in the order of the steps, for a tensor that the capture did not allocate.
  void note(const at::Tensor& tensor, const Extent& extent, Access access,
            std::optional<Allocator::Identity> allocation);
  void note(std::span<const sanitizer::Operand> operands);
  // An ExternalEvent orders a part of a replay, and the sanitizer knows only the whole.
  void skip_sanitizer() { is_sanitized_ = false; }
  // What the capture allocates: in its pool, with serial numbers between these two.
  void begin_own(c10::MempoolId_t pool, uint64_t serial) { own_ = {pool, serial, serial}; }
  void end_own(uint64_t serial) { own_.last = serial; }
  bool is_own(const Allocator::Identity& allocation) const {
    return allocation.pool == own_.pool && allocation.serial > own_.first;
  }

  // Throws, and changes nothing, if a replay would use memory that is gone or unsafe.
  void prepare_replay() const;
  void check_races(c10::Stream stream) const;

 private:
  struct Input {
    std::string description;
    ByteRanges not_overwritten{SIZE_MAX};  // By the steps so far.
    bool must_last = false;
    // Of memory that is not the allocator's, such as another process's.
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage{};
  };

  Allocator::Span own_{};
  std::map<std::pair<const void*, uint64_t>, Input> inputs_;  // By address and serial number.
  std::set<Extent> read_, overwritten_;
  std::set<sanitizer::Operand> operands_;
  bool is_sanitized_ = true;
};

}  // namespace npu
