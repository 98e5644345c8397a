#pragma once

#include "driver/host/doorbell.h"

namespace npu::host {

// Gives a peer a moment to arrive before the thread goes to sleep. Returns false when that is over.
class Patience {
 public:
  bool linger();
  // Call when ranks outnumber cores: spinning would then take the core that the peer needs.
  static void set_crowded();

 private:
  unsigned rounds_ = 0;
  Deadline until_{};
};

}  // namespace npu::host
