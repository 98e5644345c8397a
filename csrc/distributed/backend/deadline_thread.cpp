#include "distributed/backend/deadline_thread.h"

#include <condition_variable>
#include <thread>

#include "distributed/backend/submitter.h"
#include "util/running_clock.h"
#include "util/thread.h"

namespace npu::hccl {
namespace {

constexpr const char* kName = "hccl-deadlines";
constexpr auto kPeriod = std::chrono::milliseconds(50);

class DeadlineThread {
 public:
  void add(const std::shared_ptr<Submitter>& group) {
    std::lock_guard lock(mutex_);
    groups_.push_back(group);
    if (running_) return;
    if (thread_.joinable()) thread_.join();
    thread_ = start_thread(kName, [this] { run(); });
    running_ = true;
  }

  std::vector<std::shared_ptr<Submitter>> open_groups() {
    std::vector<std::shared_ptr<Submitter>> open;
    std::lock_guard lock(mutex_);
    std::erase_if(groups_, [&](const std::weak_ptr<Submitter>& entry) {
      auto group = entry.lock();
      if (!group || group->is_closed()) return true;
      open.push_back(std::move(group));
      return false;
    });
    return open;
  }

  void stop() {
    std::unique_lock lock(mutex_);
    groups_.clear();
    emptied_.notify_all();
    std::thread thread = std::move(thread_);
    lock.unlock();
    if (thread.joinable()) thread.join();
  }

 private:
  bool sleep() {
    std::unique_lock lock(mutex_);
    running_ = !emptied_.wait_for(lock, kPeriod, [&] { return groups_.empty(); });
    return running_;
  }

  void run() {
    for (RunningClock clock; sleep();) {
      const auto elapsed =
          duration_cast<driver::Timeout>(std::chrono::duration<double>(clock.advance()));
      run_guarded(kName, [&] {
        for (const auto& group : open_groups()) group->inspect(elapsed);
      });
    }
  }

  std::mutex mutex_;
  std::condition_variable emptied_;
  std::vector<std::weak_ptr<Submitter>> groups_;
  std::thread thread_;
  bool running_ = false;
};

DeadlineThread& instance() {
  static auto& thread = *new DeadlineThread;
  return thread;
}

}  // namespace

void enforce_deadlines(const std::shared_ptr<Submitter>& group) {
  instance().add(group);
}

std::vector<std::shared_ptr<Submitter>> open_groups() {
  return instance().open_groups();
}

void finish_all_groups(bool drain) {
  if (in_bad_fork()) return;
  // An exit by sys.exit(1) looks like any other, and its cause must not wait for a long timeout.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  const auto groups = instance().open_groups();
  // Newest first, so that the default group and its watchdog go last.
  for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
    drain ? (*group)->shut_down(deadline) : (*group)->abort("its process ended with an exception");
  }
  instance().stop();
}

}  // namespace npu::hccl
