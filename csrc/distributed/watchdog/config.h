// The watchdog's variables, read when a job's first group is made.
#pragma once

#include <optional>
#include <string>

namespace npu::watchdog {

struct Config {
  static Config read();

  bool is_on;
  double stall_limit;
  double heartbeat_limit;
  std::optional<double> grace;  // Until a process that ignores a fatal verdict is terminated.
  std::optional<std::string> run_id;
  std::optional<std::string> incident_folder;
  std::optional<std::string> dump_prefix;
  std::optional<std::string> pipe_prefix;
  std::optional<std::string> status_folder;
  double status_interval;
  size_t recorder_size;
};

}  // namespace npu::watchdog
