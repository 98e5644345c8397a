// The one path that every operation of a group takes: check, number, order after the caller's
// stream, launch, track. Deadlines and memory lifetimes attach here.
//
// The process group, its work objects and the deadline thread share it, from any thread. It serves
// one rendezvous of the members: a group that is rebuilt gets a new one (group_handle.h).
#pragma once

#include "distributed/backend/options.h"
#include "distributed/backend/request.h"
#include "distributed/backend/work.h"
#include "distributed/watchdog/jobs.h"

namespace npu::hccl {

class Submitter final : public std::enable_shared_from_this<Submitter>,
                        private watchdog::WatchedGroup {
 public:
  struct SubmitOptions {
    bool async;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;  // Unset means the group's.
    bool is_batch = false;                                    // Only a batch may send to itself.
  };

  // Blocks until all members have called it.
  static std::shared_ptr<Submitter> create(const c10::intrusive_ptr<c10d::Store>& store,
                                           GroupIdentity group, const Options& options);
  ~Submitter();

  // Launches all the requests or none. A blocking call gets no work object: its operations are on
  // the caller's stream.
  c10::intrusive_ptr<Work> submit(std::span<Request> requests, const SubmitOptions& options);

  // Makes the checks of submit(), and launches nothing.
  void check_only(std::span<Request> requests, const SubmitOptions& options);

  // Ties the group to a device for good. The first operation does it otherwise.
  void bind(DeviceIndex device);
  std::optional<DeviceIndex> device() const override;

  // Lets awaited and sending operations end, then leaves the group.
  void shut_down(std::chrono::steady_clock::time_point deadline =
                     std::chrono::steady_clock::time_point::max());
  // Leaves at once. Whoever waits for an unfinished operation gets an error.
  void abort(const std::string& reason);
  bool is_closed() const { return closed_.load(); }

  // For recovery. While a group is paused its deadlines stand still, and its job is not judged.
  void set_paused(bool is_paused);
  // Ends all operations as failed.
  void stop(const Error& reason);
  // Closes a group that has failed, and waiting for its operations raises no more: the caller has
  // given their outputs up. Throws if a working group has operations under way.
  void forget_operations();
  bool is_forgotten() const { return is_forgotten_.load(); }
  // Waits at most so long for the operations that somebody awaits.
  void let_finish(driver::Timeout timeout);

  // For the deadline thread.
  void inspect(driver::Timeout elapsed);
  void time_out(const OpRecord& record, driver::Timeout limit);
  std::optional<Error> failure();
  // Why the group no longer works.
  Error ending();
  [[noreturn]] void raise_ending();

  void set_timeout(std::chrono::milliseconds timeout);
  // Adds to the timeout of new operations, until the first of them has ended.
  void extend_timeout(std::chrono::milliseconds extension);

  int rank() const { return group_->rank; }
  const Settings& settings() const { return settings_; }
  uint64_t collective_count() { return inflight_.collective_count(); }
  // Null once the group is closed.
  std::shared_ptr<driver::Communicator> communicator() const;
  // Once bound. With a driver that connects late, all members must ask.
  uintptr_t handle();
  // Of the collectives, or of one peer and direction; -1 before the first use.
  c10::StreamId stream_id(driver::Kind kind, int peer);

 private:
  Submitter(GroupIdentity group, const Options& options);
  void join(const c10::intrusive_ptr<c10d::Store>& store, const Options& options);

  watchdog::Membership describe() override;
  void fail(const Error& error) override;
  void retire_stray_faults();
  [[noreturn]] void fail_for_nan(const Request& request);

  // These need `mutex_`.
  void check_usable();
  void bind_locked(DeviceIndex device);
  void check(std::span<Request> requests, const SubmitOptions& options);
  void sanitize(std::span<const Request> requests, c10::Stream caller, const CallStack* stack,
                bool async);
  std::optional<StreamLease>& lease_for(driver::Kind kind, int peer);
  c10::Stream own_stream(const driver::Operation& operation);
  void follow_last_collective(c10::Stream stream);
  bool run_here(Request& request, c10::Stream stream, const SubmitOptions& options);
  Work::Unit launch(std::span<Request> requests, c10::Stream caller, const SubmitOptions& options,
                    std::unique_lock<std::mutex>& lock);
  void connect(std::span<const std::shared_ptr<OpRecord>> records,
               std::unique_lock<std::mutex>& lock);
  void await_connection(std::unique_lock<std::mutex>& lock);
  std::shared_ptr<OpRecord> prepare(const Request& request, const SubmitOptions& options);
  void track(const std::shared_ptr<OpRecord>& record, std::shared_ptr<driver::LaunchStatus> status);
  void keep_memory(Request& request, c10::Stream stream, bool async, Work::Unit& unit) const;

  const std::shared_ptr<const GroupIdentity> group_;
  const Settings settings_ = Settings::read();
  const driver::Config config_;
  const Priority priority_;  // Of the group's streams.
  InflightOps inflight_{group_};
  watchdog::Registration registration_;
  std::atomic<DeviceIndex> device_{-1};
  std::atomic<bool> closed_{false};
  std::atomic<bool> has_left_{false};  // The first abort() has ended.
  std::atomic<bool> is_paused_{false};
  std::atomic<bool> is_forgotten_{false};
  std::atomic<bool> has_raised_{false};     // Its failure, and not through a device.
  std::atomic<bool> is_connecting_{false};  // A submission is waiting, without `mutex_`.

  // Held for a whole submission. Its one wait is that of run_here(), which is at most 20 ms.
  std::mutex mutex_;
  // The group's streams: one for collectives, and one for each peer and direction.
  std::map<std::pair<driver::Kind, int>, std::optional<StreamLease>> streams_;
  std::optional<Event> last_collective_;  // Unless it is known to have ended.
  driver::Timeout timeout_;
  driver::Timeout extension_{};
  std::shared_ptr<OpRecord> first_extended_;

  // abort() drops the communicator, so that its sockets and memory do not wait for the last work
  // object. That takes both mutexes; either is enough to read these.
  mutable std::mutex closing_mutex_;
  std::shared_ptr<driver::Communicator> communicator_;
  std::optional<Error> final_failure_;
  std::optional<watchdog::Queue> joining_;  // Until the members have met.
};

}  // namespace npu::hccl
