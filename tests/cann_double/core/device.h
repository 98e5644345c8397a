// Devices, contexts and streams. A stream gets its own thread with its first task.
#pragma once

#include <deque>
#include <set>

#include "core/memory.h"

namespace fake {

struct Stream;

struct Task {
  // Runs under the lock. It fails by throwing, and waits through `Stream::block`.
  std::function<void(Stream&)> run;
  Uses uses = {};
  // Called as the task leaves its queue, with 0 or the code of the abort that dropped it.
  std::function<void(int)> leave = nullptr;
  const char* symbol = "";
  Deadline earliest_start = {};
};

struct Model : Object {
  static constexpr auto kName = "captured model";
  std::vector<Task> tasks;  // The order of the calls, which respects every event between streams.
  std::vector<std::weak_ptr<Region>> regions;
  Stream* origin = nullptr;
  Thread* thread = nullptr;
  Handle context = nullptr;
  int mode = 0;
  bool invalidated = false;
};

struct Context : Object {
  static constexpr auto kName = "context";
  int device = 0;
  bool stops_on_failure = false;
  bool is_deterministic = false;
  Error failure;  // While it is set, no stream of the context moves.
  std::shared_ptr<Stream> default_stream;
};

struct Stream : Object, std::enable_shared_from_this<Stream> {
  static constexpr auto kName = "stream";

  void enqueue(Task task);
  // For tasks: like `wait`, but throws if the stream is aborted.
  bool block(Borrowed<bool> ready, Deadline deadline = Deadline::max());
  // For callers: waits for `ready`, and throws on an abort, a failed task or the deadline.
  void await(Borrowed<bool> ready, Deadline deadline, int timeout_code);
  void synchronize(Deadline deadline = Deadline::max());
  void forbid_capture();
  void close();

  std::shared_ptr<Context> context;
  std::deque<Task> queue;  // A task stays at the front while it runs.
  std::condition_variable has_work;
  u64 enqueued = 0;
  u64 aborts = 0;
  int abort_code = 0;
  bool aborting = false;
  bool started = false;
  bool closed = false;
  bool failure_mode_set = false;
  bool saturates = false;
  bool overflow_switch = false;
  bool has_host_functions = false;
  u64 subscriber = 0;
  Error failure;  // In failure mode 0, kept for the next synchronize.
  std::shared_ptr<Model> capture;
};
using Streams = std::vector<std::shared_ptr<Stream>>;

struct Device {
  int references = 0;
  u64 used = 0;
  int events = 0;
  int saturation_mode = 1;
  bool overflowed = false;  // On any of its streams.
  std::shared_ptr<Context> default_context;
  Streams streams;
  std::set<int> peers;

  u64 aborts = 0;
  bool aborted = false;  // And given no work since.
  int fault = 0;         // The code of the first failed task, until abort or repair.
  void* fault_address = nullptr;
  u64 fault_size = 0;
  const char* hccl_call = nullptr;  // The one in progress.
  std::set<std::string> communicator_names;
};

struct Machine {
  std::deque<Device> devices;
  int device_count = 0;
  int default_device = -1;
  u64 memory = 0;
  bool is_950 = false;
  bool is_a3 = false;
  bool is_first_generation = false;
  bool is_deterministic = false;
  bool has_process_options = false;  // From 9.0.0, operators read those and not the context's.
  bool dumps_from_init = false;
  double event_wait_seconds = 0;
  double latency_seconds = 0;
};

Machine& machine();
Device& device_at(int id);
std::shared_ptr<Context> current_context();
std::shared_ptr<Context> create_context(int device);
void set_device(int id);
std::shared_ptr<Stream> create_stream(std::shared_ptr<Context> context);
// Null is the default stream. Refuses a stream of another context.
std::shared_ptr<Stream> own_stream(Handle handle);
Streams streams_of(const Context& context);
// Stops running work and drops queued work. False if a callback outlasted the deadline.
bool abort_streams(const Streams& streams, int code, Deadline deadline = Deadline::max());
// The deadline of a synchronize.
Deadline after_timeout(int milliseconds);
void forbid_blocking_during_capture();

constexpr u64 kMaxStreams = 1984;
constexpr bool is_memory_fault(int code) {
  return code >= kUce && code <= kSuspectedMemory;
}

}  // namespace fake
