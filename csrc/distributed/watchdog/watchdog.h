// One rank's WatchDog for one job. A job starts with its default group and ends with it, and holds
// every group whose members are all in that one. The judging is the monitor's.
//
// Threads: it owns one, which ten times a second, and more often in trouble, publishes the rank's
// state and acts on the monitor's verdict. That thread touches only the board's shared memory,
// never takes the GIL, and takes no lock that is held across a wait or an allocation of device
// memory. It keeps this object alive, and close() waits for it for a few seconds.
//
// Lock order: mutex_, then a group's own.
#pragma once

#include <condition_variable>
#include <set>
#include <thread>

#include "core/runtime/wait.h"
#include "distributed/watchdog/config.h"
#include "distributed/watchdog/python_hooks.h"
#include "distributed/watchdog/rank_file.h"
#include "distributed/watchdog/termination.h"

namespace npu::watchdog {

void say(const std::string& text);

// A group, as the watchdog needs it. These are called on its thread, and must not block.
class WatchedGroup {
 public:
  // All but the fields that say which group it is.
  virtual Membership describe() = 0;
  virtual std::optional<DeviceIndex> device() const = 0;
  virtual void fail(const Error& error) = 0;

 protected:
  ~WatchedGroup() = default;
};

class Watchdog : public std::enable_shared_from_this<Watchdog> {
 public:
  // Throws if the rank's file cannot be set up.
  Watchdog(Config config, Placement placement, int rank);

  void start();
  // Publishes the rank's last state and leaves the board.
  void close();
  bool is_closed() const { return is_closed_.load(); }
  bool covers(const std::vector<int>& global_ranks) const;
  void publish();

  void watch(WatchedGroup& watched, const hccl::GroupIdentity& group);
  // Its last state stays on the board. Call before failing it on its way out.
  void unwatch(WatchedGroup& watched);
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
  // A process whose script has never been told the verdict must not end well.
  void note_raised();

 private:
  struct GroupEntry {
    WatchedGroup* watched;  // Null once the group has been left.
    Membership view;
    driver::Timeout seen_at{};  // The moment that the ages in `view` count from.
  };

  // These need the mutex.
  void refresh(GroupEntry& group, double elapsed);
  RankState own_state(double elapsed);
  bool has_failure();
  bool is_unchecked() const;
  void wake() const;

  void await_release() const;

  // The thread's, in watchdog_thread.cpp.
  void run();
  // False when a SIGTERM may take its course.
  bool tick(double elapsed);
  void adopt_verdict(const std::string& message);
  void terminate();
  void leave();

  static inline std::atomic<int> running_count_{0};  // In this process.

  const Config config_;
  const std::set<int> job_ranks_;
  const std::chrono::milliseconds verdict_timeout_;  // A larger job takes longer to judge.
  Fd wake_;  // Closed under `mutex_`, once the thread has ended.
  const uint64_t interruptions_ = interruption_count();
  std::atomic<bool> is_closed_{false};

  mutable std::mutex mutex_;  // Guards this block.
  std::condition_variable decided_;
  std::optional<RankFile> file_;  // Until close(). The thread uses it without the mutex.
  std::vector<GroupEntry> groups_;
  std::map<std::string, int> incarnations_;
  RankState self_;
  std::optional<std::string> verdict_;
  std::optional<std::chrono::steady_clock::time_point> verdict_deadline_;
  bool has_left_ = false;

  // The thread's own.
  std::optional<DeferredTermination> termination_;
  uint32_t traces_given_ = 0;
  bool has_verdict_ = false;
  bool is_troubled_ = false;
  double since_failure_ = 0;
  double since_verdict_ = 0;
  double since_signal_ = 0;
};

}  // namespace npu::watchdog
