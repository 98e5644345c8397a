// A rolling signature of a group's collectives. Members whose signatures differ after the same
// number of calls have disagreed about one, even if the transport completed it.
#pragma once

#include <bit>

#include "distributed/progress/op_record.h"

namespace npu::hccl {

class RollingSignature {
 public:
  // For each collective, in order.
  void add(const OpRecord& record) {
    mix(static_cast<uint64_t>(record.kind));
    mix(std::hash<std::string_view>()(record.dtype.name));
    mix(static_cast<uint64_t>(record.reduction));
    mix(record.peer);
    // Each rank of an all-to-all has counts of its own.
    if (record.kind != driver::Kind::kAllToAll) mix(record.count);
    if (record.kind == driver::Kind::kAllGather) {
      for (const int64_t count : record.expects) mix(count);
    } else if (record.kind == driver::Kind::kReduceScatter) {
      for (const int64_t count : record.sends) mix(count);
    }
    marks_.resize(marks_.size() - std::countr_zero(static_cast<uint64_t>(record.sequence)));
    marks_.emplace_back(record.sequence, value_ >> 1);
  }

  // At the latest multiple of each power of two, so that members share one while their counts
  // differ.
  const std::vector<watchdog::Mark>& marks() const { return marks_; }

 private:
  void mix(uint64_t word) { value_ = std::rotl((value_ ^ word) * 0x9e3779b97f4a7c15, 29); }

  uint64_t value_ = 0;
  std::vector<watchdog::Mark> marks_;
};

}  // namespace npu::hccl
