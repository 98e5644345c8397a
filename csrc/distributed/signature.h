// A rolling signature of a group's collectives. Members whose signatures differ after the same
// number of calls have disagreed about one, even if the transport completed it.
#pragma once

#include <bit>

#include "distributed/flight.h"

namespace npu::hccl {

class RollingSignature {
 public:
  // For each collective, in order.
  void add(const Flight& flight) {
    mix(static_cast<uint64_t>(flight.kind));
    mix(std::hash<std::string_view>()(flight.dtype.name));
    mix(static_cast<uint64_t>(flight.reduction));
    mix(flight.peer);
    // Each rank of an all-to-all has counts of its own.
    if (flight.kind != driver::Kind::kAllToAll) mix(flight.count);
    if (flight.kind == driver::Kind::kAllGather) {
      for (const int64_t count : flight.expects) mix(count);
    } else if (flight.kind == driver::Kind::kReduceScatter) {
      for (const int64_t count : flight.sends) mix(count);
    }
    marks_.resize(marks_.size() - std::countr_zero(static_cast<uint64_t>(flight.sequence)));
    marks_.emplace_back(flight.sequence, value_ >> 1);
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
