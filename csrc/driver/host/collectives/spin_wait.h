#pragma once

#include <string>
#include <vector>

#include "driver/host/runtime/futex_condition.h"

namespace npu::host {

// A digit for each core up to the last that this thread may run on: 1 if it may, and 0 if not.
std::string own_cores();
// Takes that of each rank of one machine.
bool outnumber_cores(const std::vector<std::string>& cores_by_rank);

// Gives a peer a moment to arrive before the thread goes to sleep. Returns false when that is over.
class SpinWait {
 public:
  bool spin();
  // Call when ranks outnumber cores: spinning would then take the core that the peer needs.
  static void set_oversubscribed();

 private:
  unsigned rounds_ = 0;
  Deadline until_{};
};

}  // namespace npu::host
