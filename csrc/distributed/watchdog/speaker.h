// The work of the one rank that speaks for a node: it gathers evidence when some rank has a
// concern, diagnoses it, and announces incidents on the board and to the other nodes. Any rank
// takes over when those below it have exited or stopped beating.
#pragma once

#include "distributed/watchdog/board.h"
#include "distributed/watchdog/reporter.h"
#include "distributed/watchdog/roster.h"
#include "distributed/watchdog/store_link.h"

namespace npu::watchdog {

// Used only by the watchdog thread.
class Speaker {
 public:
  Speaker(const Config& config, const Roster& roster, Board& board, Reporter& reporter,
          c10::intrusive_ptr<c10d::Store> store);

  // `warning` is the latest on the board. `cannot_wait` asks for a verdict on what there is.
  void tick(double elapsed, const std::optional<diagnosis::Incident>& warning, bool cannot_wait);
  // After this rank's last report.
  void leave(bool process_goes_on);

 private:
  bool is_speaker() const;
  Concern node_concern() const;
  std::vector<diagnosis::RankState> local_states() const;
  diagnosis::Snapshot gather(const StoreLink::Inbox& inbox) const;
  void judge(diagnosis::Snapshot snapshot, const std::optional<diagnosis::Incident>& warning,
             double elapsed);
  bool has_stacks(const diagnosis::Verdict& verdict, const diagnosis::Snapshot& snapshot,
                  double elapsed);
  void ask_for_stacks(const std::vector<int>& ranks) const;
  void resolve(const std::optional<diagnosis::Incident>& warning, double elapsed);
  void issue(diagnosis::Incident incident);
  void announce(const diagnosis::Incident& incident);

  const Config& config_;
  const Roster& roster_;
  Board& board_;
  Reporter& reporter_;
  std::shared_ptr<StoreLink> link_;  // Null if the job has one node.
  std::vector<diagnosis::Incident> unsent_;
  std::vector<int> stacks_wanted_;

  uint64_t store_rounds_ = 0;
  double store_silent_ = 0;
  double since_look_ = 0;
  double look_left_ = 0;  // How long an inquiry into slowness may still last.
  double awaiting_stacks_ = 0;
  double calm_ = 0;
  diagnosis::Verdict successor_;  // What would replace the standing warning, and since when.
  double successor_age_ = 0;
  bool has_warned_ = false;
  // A fatal verdict goes through the store first, where the earliest of all nodes' wins.
  std::optional<diagnosis::Incident> proposal_;
  double proposal_age_ = 0;
};

}  // namespace npu::watchdog
