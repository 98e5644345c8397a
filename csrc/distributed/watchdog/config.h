// The variables that a rank's watchdog reads, when a job's first group is made. The monitor reads
// the others.
#pragma once

#include <cstddef>
#include <optional>

namespace npu::watchdog {

struct Config {
  static Config read();

  bool is_on;
  std::optional<double> grace;  // Until a process that ignores a fatal verdict is terminated.
  size_t recorder_size;
};

}  // namespace npu::watchdog
