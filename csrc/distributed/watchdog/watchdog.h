// One rank's watchdog for one job. A job starts with its default group and ends with it, and holds
// every group whose members are all in that one.
//
// Threads: it owns one, which never takes the GIL. Ten times a second, and more often in trouble,
// that publishes the rank's state, does the speaker's work if it falls to this rank, and acts on
// what is announced. close() joins it.
#pragma once

#include <condition_variable>
#include <thread>

#include "core/wait.h"
#include "distributed/flight.h"
#include "distributed/watchdog/python_link.h"
#include "distributed/watchdog/speaker.h"
#include "distributed/watchdog/termination.h"

namespace npu::watchdog {

// A group, as the watchdog needs it. These are called on its thread, and must not block.
class Subject {
 public:
  // All but the fields that say which group it is.
  virtual diagnosis::Membership describe() = 0;
  virtual std::optional<DeviceIndex> device() const = 0;
  virtual void fail(const Error& error) = 0;

 protected:
  ~Subject() = default;
};

class Watchdog {
 public:
  // Throws if the board cannot be set up. Call start() once the first group is watched.
  Watchdog(Config config, Roster roster, c10::intrusive_ptr<c10d::Store> store);
  ~Watchdog();

  void start();
  // Publishes the rank's last state and leaves the board.
  void close();
  bool is_closed() const { return is_closed_.load(); }
  bool covers(const std::vector<int>& global_ranks) const;

  void watch(Subject& subject, const hccl::GroupIdentity& group);
  // Its last state stays on the board. Call before failing it on its way out.
  void unwatch(Subject& subject);
  // Says how the process is ending, or what is wrong with it, in the terms of RankState.
  void set_ending(const std::string& ending, const std::string& detail);
  void set_fault(const std::string& fault, const std::string& detail);

  // While any rank is paused, only a fault that a rank has reported gives a verdict. A paused rank
  // reports no new one and is not terminated. If it has one, pausing waits for that verdict.
  void set_paused(bool is_paused);

  // The fatal verdict as a message, if there is one. If a group has failed, waits a few seconds
  // for it.
  std::optional<std::string> await_verdict();
  std::optional<std::string> verdict() const;
  // This node's ranks and the latest incident, as JSON.
  std::string status();
  Path dump_recorder(std::optional<Path> path);

 private:
  struct Watched {
    Subject* subject;  // Null once the group has been left.
    diagnosis::Membership view;
  };

  // These need the mutex.
  void refresh(Watched& group, double elapsed);
  diagnosis::RankState own_state(double elapsed);
  bool has_failure();

  void wake() const;

  // The thread's, in watchdog_thread.cpp.
  void run();
  // False when a SIGTERM may take its course.
  bool tick(double elapsed);
  void read_notices();
  void adopt_verdict(const diagnosis::Incident& incident);
  bool has_pending_verdict(const diagnosis::RankState& own) const;
  void leave();

  static inline std::atomic<int> running_count_{0};  // In this process.

  const Config config_;
  const Roster roster_;
  Fd wake_;  // Closed under `mutex_`, once the thread has ended.
  const uint64_t interruptions_ = interruption_count();
  std::atomic<bool> is_closed_{false};

  mutable std::mutex mutex_;  // Guards this block.
  std::condition_variable decided_;
  std::vector<Watched> groups_;
  std::map<std::string, int> incarnations_;
  diagnosis::RankState self_;
  std::optional<std::string> verdict_;
  std::optional<std::chrono::steady_clock::time_point> patience_ends_;

  std::timed_mutex work_mutex_;  // Held by the thread while it works; guards the rest.
  std::optional<Reporter> reporter_;
  std::optional<Board> board_;
  std::optional<Speaker> speaker_;
  std::optional<PythonLink> python_;
  std::optional<DeferredTermination> termination_;
  std::optional<diagnosis::Incident> warning_, fatal_;
  uint64_t posts_seen_ = 0;
  bool is_troubled_ = false;
  double since_failure_ = 0;
  double since_verdict_ = 0;
  double since_signal_ = 0;

  std::thread thread_;
};

}  // namespace npu::watchdog
