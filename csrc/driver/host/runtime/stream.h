// Streams and events of the host driver.
//
// A stream numbers its tasks, and a position in time is a set of marks, "that stream has finished
// task n". So recording and waiting for events enqueue nothing and need no thread.
//
// Threads: a stream owns at most one worker. It starts with the first queued task, ends after a
// while without any, and is joined by the next start or by the destructor.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "driver/api/runtime.h"
#include "driver/host/runtime/futex_condition.h"

namespace npu::host {

class Task {
 public:
  virtual ~Task() = default;
  // True when the task has ended. False if it would have to wait past `pause`; it is then called
  // again, possibly on another thread.
  virtual bool advance(Deadline pause) noexcept = 0;
};

struct Counter {
  std::atomic<uint64_t> finished{0};
  FutexCondition condition;
};

struct Mark {
  std::shared_ptr<Counter> counter;
  uint64_t ticket;

  bool reached() const { return counter->finished.load() >= ticket; }
};

using Marks = std::vector<Mark>;

class Stream final : public driver::Stream {
 public:
  // Runs the queued tasks to their end.
  ~Stream() override;

  void wait(const driver::Event& event) override;
  void copy(void* destination, const void* source, size_t bytes, driver::CopyKind kind) override;
  bool query() override;
  bool synchronize(driver::Timeout timeout) override;

  void enqueue(std::unique_ptr<Task> task);
  // If the stream is idle, takes the task, runs it here until `pause`, and queues what is left.
  bool run_here(std::unique_ptr<Task>& task, Deadline pause);
  // What work enqueued now would have to wait for.
  Marks frontier();

 private:
  struct Entry {
    uint64_t ticket;
    Marks after;
    std::unique_ptr<Task> task;
  };

  // These need the mutex.
  bool prune();
  uint64_t take_ticket();
  void wake_worker();

  void finish(uint64_t ticket);
  void work();

  const std::shared_ptr<Counter> counter_ = std::make_shared<Counter>();
  std::atomic<bool> idle_{true};  // The frontier is empty; lets kernels skip the mutex.

  std::mutex mutex_;
  std::condition_variable changed_;
  Marks frontier_;
  std::deque<Entry> queue_;
  uint64_t tickets_ = 0;
  std::thread worker_;
  bool worker_running_ = false;
  bool closing_ = false;
};

// An event that is not made of this process's marks, so that waiting for it takes a task.
class ForeignEvent : public driver::Event {
 public:
  virtual void block(Stream& stream) const = 0;
};

class Event final : public driver::Event {
 public:
  explicit Event(bool timing) : timing_(timing) {}

  void record(driver::Stream& stream) override;
  bool query() const override;
  bool synchronize(driver::Timeout timeout) const override;
  double milliseconds_until(const driver::Event& end) const override;
  std::chrono::microseconds timestamp() const override {
    return std::chrono::duration_cast<std::chrono::microseconds>(time().time_since_epoch());
  }

  Marks marks() const;

 private:
  Clock::time_point time() const;

  const bool timing_;
  mutable std::mutex mutex_;
  Marks marks_;
  std::shared_ptr<Clock::time_point> time_;  // Written by the stream before the marks are reached.
};

}  // namespace npu::host
