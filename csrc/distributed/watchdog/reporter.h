// What a rank leaves for people and tools: incident files, recorder dumps and the status file.
// None of it may harm training, so a failure to write is a warning on stderr, given once.
#pragma once

#include <set>

#include "distributed/diagnosis/snapshot.h"
#include "distributed/watchdog/config.h"
#include "distributed/watchdog/files.h"
#include "driver/os.h"

namespace npu::watchdog {

void say(const std::string& text);

// Used by one thread at a time.
class Reporter {
 public:
  // `node` tells this node's files from the others'.
  Reporter(Config config, std::string job, std::string node, int rank, int size);
  Reporter(const Reporter&) = delete;
  ~Reporter();

  diagnosis::Incident make_incident(const diagnosis::Verdict& verdict, diagnosis::Snapshot evidence,
                                    int number) const;
  // False if there was a file already and it was kept.
  bool write(const diagnosis::Incident& incident, IfExists if_exists = IfExists::kReplace);
  // The report, and where its file is.
  std::string message(const diagnosis::Incident& incident) const;

  // Throws on failure. Without a path it goes where TORCH_HCCL_DEBUG_INFO_TEMP_FILE says.
  Path dump_recorder(std::optional<Path> path = std::nullopt) const;
  void dump_recorder_or_warn();
  // Serves the trigger pipe and keeps the status file current.
  void keep_up(const diagnosis::RankState& state, const std::string& error, double elapsed,
               bool now);

 private:
  Path folder() const;
  Path file_of(const diagnosis::Incident& incident) const;
  void write_status(const diagnosis::RankState& state, const std::string& error);
  template <typename Action>
  void or_warn(const char* what, Action action);

  const Config config_;
  const std::string job_;
  const std::string node_;
  const int rank_;
  const int size_;
  const Path temporary_ = temporary_directory();
  std::set<std::string_view> warned_;
  Path pipe_path_;
  Fd pipe_;
  Path status_path_;
  double since_status_ = 0;
};

}  // namespace npu::watchdog
