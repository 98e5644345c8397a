// What every entry point shares: the lock, errors, the log, injected faults and handles.
//
// One mutex guards all state of the double. Entry points and stream tasks hold it, and let go of it
// only in `wait` and under `Unlocked`. State is never destroyed, so threads may outlive `main`.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#define API extern "C" int

namespace fake {

using i64 = int64_t;
using u32 = uint32_t;
using u64 = uint64_t;
using Handle = void*;

enum Code : int {
  kNotInitialised = 100001,
  kRepeatInit = 100002,
  kRepeatFinalize = 100037,
  kParameter = 107000,
  kBadDevice = 107001,
  kNoContext = 107002,
  kWrongContext = 107003,
  kUnaligned = 107008,
  kWaitTimeout = 107019,
  kTaskTimeout = 107020,
  kDeviceAborted = 107022,
  kStreamAborted = 107023,
  kCapturing = 107041,
  kNullArgument = 161001,
  kBadArgument = 161002,
  kUnsupported = 207000,
  kOutOfMemory = 207001,
  kNoDevice = 207004,
  kNoEvents = 207007,
  kNoStreams = 207008,
  kOperatorRuntime = 361001,
  kAiCpuFault = 507018,
  kVectorCoreFault = 507035,
  kStreamTimeout = 507046,
  kEventTimeout = 507047,
  kCollectiveTimeout = 507048,
  kUce = 507053,
  kSuspectedMemory = 507055,

  kHcclParameter = 1,
  kHcclNull = 2,
  kHcclUnsupported = 5,
  kHcclUnavailable = 7,
  kHcclSyscall = 8,
  kHcclTimeout = 9,
  kHcclFile = 10,
  kHcclRuntime = 15,
  kHcclAgain = 20,
  kHcclRemote = 21,
  kHcclSuspended = 22,
};

struct Error {
  int code = 0;
  std::string text;
  bool refusal = false;  // The caller broke a rule, as opposed to bad luck.
};

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);
[[noreturn, gnu::format(printf, 2, 3)]] void refuse(int code, const char* pattern, ...);
[[noreturn, gnu::format(printf, 2, 3)]] void fail(int code, const char* pattern, ...);
#define REQUIRE(condition, ...) ((condition) ? void() : ::fake::refuse(__VA_ARGS__))
#define DEREF(pointer) (*(REQUIRE(pointer, ::fake::kParameter, #pointer " is null"), pointer))

// Borrows a lambda. Hundreds of std::functions would double the time to compile.
template <class Result>
class Borrowed {
 public:
  template <class Lambda>
  Borrowed(const Lambda& lambda)
      : lambda_(&lambda),
        call_([](const void* it) -> Result { return (*static_cast<const Lambda*>(it))(); }) {}
  Result operator()() const { return call_(lambda_); }

 private:
  const void* lambda_;
  Result (*call_)(const void*);
};

// Runs an entry point under the lock, and turns what it throws into its status.
int serve(const char* symbol, Borrowed<void> body);
void report_refusal(const char* symbol, const Error& error);
bool is_logging();
// Logs the current symbol, followed by these details.
void note(const std::string& details = "");

struct Thread {
  const char* symbol = "";
  int task_fault = 0;  // Injected into the work that this call enqueues.
  bool task_hangs = false;
  bool in_callback = false;
  Handle context = nullptr;
  int capture_mode = 0;
  bool saturates = false;  // These two belong to the kernel that the thread is running.
  bool overflowed = false;
  int last_code = 0;
  std::string last_text;
};
Thread& self();

bool initialised();
void set_initialised(bool value);
void require_initialised();
void read_injections();
std::string setting(const char* name, const std::string& otherwise);
double number_setting(const char* name, double otherwise);

using Clock = std::chrono::steady_clock;
using Deadline = Clock::time_point;
Deadline after(double seconds);  // Never, unless it is positive.

std::mutex& big_lock();
struct Unlocked {
  Unlocked() { big_lock().unlock(); }
  ~Unlocked() { big_lock().lock(); }
  Unlocked(const Unlocked&) = delete;
};
// Sleeps until `ready`, which is checked after each `announce`. False if the deadline came first.
bool wait(Borrowed<bool> ready, Deadline deadline = Deadline::max());
void announce();

// Handles are never reused, so a stale one is always noticed.
struct Object {
  virtual ~Object() = default;
  Handle handle = nullptr;
};
Handle publish(std::shared_ptr<Object> object);
void retire(Handle handle);
std::shared_ptr<Object> lookup(Handle handle);
// Refuses if objects of aclnn are still alive.
void check_leaks();
struct MustBeDestroyed : Object {
  bool excused = false;
};

template <class T>
std::shared_ptr<T> find(Handle handle, int code = kParameter) {
  auto object = std::dynamic_pointer_cast<T>(lookup(handle));
  REQUIRE(object, code, "%p is not a live %s", handle, T::kName);
  return object;
}

constexpr u64 round_up(u64 value, u64 unit) {
  return (value + unit - 1) / unit * unit;
}

}  // namespace fake
