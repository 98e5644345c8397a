// What the devices did between a profiler's start and stop. Any thread may add to it. It has no
// thread of its own: each launch collects the earlier work of its stream that has ended.
#pragma once

#include <deque>
#include <mutex>
#include <unordered_map>

#include "profiler/stream_clock.h"

namespace npu::trace {

// Who launches. The ids are PyTorch's, of the innermost operator and of the latest named range.
struct Caller {
  int32_t thread = 0;
  uint64_t op = 0, range = 0;
};

// The calling thread's, as the profiler has told it.
Caller current_caller();

struct Span {
  Work work;
  std::string name;
  c10::Stream stream;
  Caller caller;
  Time launched_at;
  Time start{}, end{};
  Details details{};
};

struct Result {
  std::vector<Span> spans;
  std::map<int, std::string> groups;
  int64_t dropped = 0;
};

class Recording {
 public:
  // One at a time.
  static void start();
  static Result stop();
  static std::shared_ptr<Recording> current();

  // Empty if the stream cannot be timed.
  StreamClock::Timestamp place(c10::Stream stream);
  void add_timed(Span span);
  // These end where the stream is now.
  void add_enqueued(Span span, StreamClock::Timestamp start);
  void add_collective(Collective collective, c10::Stream stream);

 private:
  struct Pending {
    Span span;
    StreamClock::Timestamp start, end;
    std::shared_ptr<driver::LaunchStatus> status;  // In place of `start`.
  };

  Result finish();

  // These need the mutex.
  StreamClock::Timestamp try_to_place(c10::Stream stream);
  void follow(Pending pending);
  void collect(Pending& pending, Time timeout);

  std::mutex mutex_;
  bool has_finished_ = false;
  StreamClock clock_;
  std::unordered_map<c10::Stream, std::deque<Pending>> pending_;
  Result result_;
};

}  // namespace npu::trace
