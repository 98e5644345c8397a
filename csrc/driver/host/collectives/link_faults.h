// What bad and slow links do to the data that one operation receives from ranks of its node.
#pragma once

#include "driver/host/collectives/group.h"
#include "driver/host/faults/faults.h"

namespace npu::host {

class LinkFaults {
 public:
  static constexpr int kEverySource = -1;

  LinkFaults(Group& group, const driver::Operation& operation)
      : group_(group), operation_(operation) {}

  // Counts this operation on the link from a local rank, which must have posted its part.
  void expect(int source);

  // Calls `read`, which takes data from that rank, at the speed of its link.
  template <typename Read>
  void carry(int source, Read read) const {
    if (slow_.empty()) return read();
    const auto start = Clock::now();
    read();
    hold_back(source, start);
  }

  // Damages the outputs. No peer may still be reading them.
  void corrupt() const;

 private:
  void hold_back(int source, Clock::time_point start) const;

  Group& group_;
  const driver::Operation& operation_;
  std::vector<std::pair<int, InjectedFault>> slow_, bad_;  // By source.
};

}  // namespace npu::host
