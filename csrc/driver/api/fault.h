// A device's asynchronous errors. While one is set, everything that could hand on the output of
// failed work throws it. Safe to use from any thread.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <vector>

#include "util/error.h"

namespace npu::driver {

class Fault {
 public:
  // Finds failures that nobody reports, and calls set() for them. Any thread may poll, and does so
  // for each kernel, so it must be quick and must not block.
  struct Probe {
    virtual void poll() = 0;
  };
  // The one probe, which must outlive this.
  void watch(Probe& probe) { probe_ = &probe; }

  // `owner` identifies what failed, such as a communicator.
  void set(const Error& error, const void* owner);

  // The owner is gone. Its error goes too, but only after somebody has been thrown it.
  void retire(const void* owner);

  // As retire(), for an owner that has thrown its error itself.
  void withdraw(const void* owner);

  // As set(), but this error is thrown in place of the older ones.
  void supersede(const Error& error, const void* owner);
  // After a recovery, which has dealt with everything.
  void clear();

  // Throws the oldest error.
  void check() {
    poll();
    if (is_set_.load()) report();
  }

  // The oldest error whose owner is still there, without counting it as thrown.
  std::optional<Error> peek() const;

 private:
  struct Entry {
    Error error;
    const void* owner;  // Null once retired.
    bool reported = false;
  };

  void poll() const {
    if (Probe* probe = probe_.load()) probe->poll();
  }
  void report();
  void drop_settled();

  mutable std::mutex mutex_;
  std::vector<Entry> entries_;
  std::atomic<bool> is_set_{false};
  std::atomic<Probe*> probe_{nullptr};
};

}  // namespace npu::driver
