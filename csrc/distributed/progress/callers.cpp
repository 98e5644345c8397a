#include "distributed/progress/callers.h"

#include <c10/util/thread_name.h>
#include <unistd.h>

#include "core/runtime/wait.h"

namespace npu::hccl {
namespace {

constexpr int32_t kNobody = -1;

struct CallingThread {
  const bool is_autograds = c10::getThreadName().starts_with("pt_autograd");
  Caller latest{is_autograds || gettid() == getpid() ? 0 : gettid()};
  int wait_depth = 0;  // A signal handler may wait inside a wait.
  bool waits_in_background = false;
  driver::Timeout waits_since{};
};

thread_local CallingThread calling_thread;
std::atomic<Caller> leader{{kNobody}};
std::atomic<int> foreground_waits{0}, background_waits{0};

}  // namespace

Caller awaiting(c10::Stream stream) {
  calling_thread.latest.stream = static_cast<int32_t>(stream.id());
  return calling_thread.latest;
}

Caller making(driver::Kind kind, c10::Stream stream) {
  const Caller caller = awaiting(stream);
  const int32_t leading = leader.load().thread;
  const bool takes_lead = kind != driver::Kind::kRecv && (caller.stream == 0 || leading == kNobody);
  if (!calling_thread.is_autograds &&
      (caller.thread == 0 || caller.thread == leading || takes_lead))
    leader.store(caller, std::memory_order_relaxed);
  return caller;
}

bool is_background(Caller caller) {
  const Caller lead = leader.load();
  return caller.thread != 0 && caller.thread != lead.thread && caller.stream != lead.stream;
}

void begin_thread_wait() {
  CallingThread& self = calling_thread;
  if (self.wait_depth++ > 0) return;
  self.waits_in_background = is_background(self.latest);
  self.waits_since = driver::steady_now();
  ++(self.waits_in_background ? background_waits : foreground_waits);
}

void end_thread_wait() {
  CallingThread& self = calling_thread;
  if (--self.wait_depth > 0) return;
  --(self.waits_in_background ? background_waits : foreground_waits);
  if (self.waits_in_background) add_blocked_time(self.waits_since - driver::steady_now());
}

// Without Python, neither kind is counted.
bool is_foreground_blocked() {
  return is_blocked() && (foreground_waits > 0 || background_waits == 0);
}

}  // namespace npu::hccl
