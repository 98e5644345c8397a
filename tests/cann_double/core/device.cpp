#include "core/device.h"

#include <pthread.h>

#include <thread>
#include <utility>

namespace fake {
namespace {

void pop_task(Stream& stream, int abort_code) {
  if (stream.queue.front().leave) stream.queue.front().leave(abort_code);
  stream.queue.pop_front();
}

void record_failure(Stream& stream, const Task& task, Error error) {
  if (error.refusal) report_refusal(task.symbol, error);
  self().symbol = task.symbol;
  note(format("task_failed=%d", error.code));
  error = {error.code,
           format("a task of %s failed with %d: %s", task.symbol, error.code, error.text.c_str())};
  Context& context = *stream.context;
  Error& slot = context.stops_on_failure ? context.failure : stream.failure;
  if (!slot.code) slot = error;

  Device& device = machine().devices[context.device];
  device.aborted = false;
  if (device.fault && (is_memory_fault(device.fault) || !is_memory_fault(error.code))) return;
  device.fault = error.code;
  device.fault_address = nullptr;
  device.fault_size = 0;
  for (auto& region : task.uses) {
    if (region->device < 0) continue;
    device.fault_address = region->base;
    device.fault_size = region->size;
  }
}

void run_stream(std::shared_ptr<Stream> stream) {
  pthread_setname_np(pthread_self(), "double stream");  // A benchmark leaves out their time.
  std::unique_lock lock(big_lock());
  while (true) {
    if (stream->aborting) {
      while (!stream->queue.empty()) pop_task(*stream, stream->abort_code);
      stream->aborting = false;
      announce();
    }
    if (stream->closed) return;
    if (stream->queue.empty() || stream->context->failure.code) {
      stream->has_work.wait(lock);
      continue;
    }
    Task& task = stream->queue.front();
    if (Clock::now() < task.earliest_start) {
      stream->has_work.wait_until(lock, task.earliest_start);
      continue;
    }
    try {
      task.run(*stream);
    } catch (const Error& error) {
      if (!stream->aborting) record_failure(*stream, task, error);
    }
    if (stream->context->failure.code) {
      announce();
    } else if (!stream->aborting) {
      pop_task(*stream, 0);
      announce();
    }
  }
}

}  // namespace

void Stream::enqueue(Task task) {
  Thread& thread = self();
  task.symbol = thread.symbol;
  if (thread.task_hangs) task.run = [](Stream& stream) { stream.block([] { return false; }); };
  if (int code = thread.task_fault) task.run = [code](Stream&) { fail(code, "injected error"); };
  if (capture) {
    REQUIRE(!capture->invalidated, kCapturing, "the capture was invalidated");
    capture->regions.insert(capture->regions.end(), task.uses.begin(), task.uses.end());
    if (task.leave) task.leave(0);
    capture->tasks.push_back({task.run});
    return;
  }
  wait([&] { return !aborting; });
  REQUIRE(!closed, kParameter, "the stream was destroyed");
  if (context->failure.code) throw context->failure;
  device_at(context->device).aborted = false;
  if (machine().latency_seconds > 0) task.earliest_start = after(machine().latency_seconds);
  queue.push_back(std::move(task));
  ++enqueued;
  if (!started) std::thread(run_stream, shared_from_this()).detach();
  started = true;
  has_work.notify_one();
}

bool Stream::block(Borrowed<bool> ready, Deadline deadline) {
  bool in_time = wait([&] { return aborting || ready(); }, deadline);
  if (aborting) fail(abort_code, "aborted");
  return in_time;
}

void Stream::await(Borrowed<bool> ready, Deadline deadline, int timeout_code) {
  u64 earlier_aborts = aborts - aborting;
  bool in_time =
      wait([&] { return aborts != earlier_aborts || context->failure.code || ready(); }, deadline);
  if (aborts != earlier_aborts) fail(abort_code, "the work was aborted");
  if (context->failure.code) throw context->failure;
  if (!in_time) {
    note(format("expired=%d", timeout_code));  // The runtime logs each as an error.
    fail(timeout_code, "the wait timed out");
  }
  if (failure.code) throw std::exchange(failure, {});
}

void Stream::synchronize(Deadline deadline) {
  forbid_capture();
  u64 target = enqueued;
  await([&] { return enqueued - queue.size() >= target; }, deadline, kStreamTimeout);
}

void Stream::forbid_capture() {
  if (!capture) return;
  capture->invalidated = true;
  refuse(kCapturing, "the stream is being captured");
}

void Stream::close() {
  auto alive = shared_from_this();
  abort_streams({alive}, kStreamAborted);
  closed = true;
  has_work.notify_one();
  std::erase(machine().devices[context->device].streams, alive);
  retire(handle);
}

Machine& machine() {
  static auto* state = new Machine;
  return *state;
}

Device& device_at(int id) {
  require_initialised();
  REQUIRE(id >= 0 && id < machine().device_count, kBadDevice, "there is no device %d", id);
  return machine().devices[id];
}

std::shared_ptr<Context> current_context() {
  require_initialised();
  if (!self().context && machine().default_device >= 0) set_device(machine().default_device);
  REQUIRE(self().context, kNoContext, "this thread has set no device or context");
  return find<Context>(self().context, kNoContext);
}

std::shared_ptr<Context> create_context(int device) {
  auto context = std::make_shared<Context>();
  context->device = device;
  context->default_stream = create_stream(context);
  publish(context);
  return context;
}

void set_device(int id) {
  Device& device = device_at(id);
  if (!device.default_context) device.default_context = create_context(id);
  ++device.references;
  self().context = device.default_context->handle;
}

std::shared_ptr<Stream> create_stream(std::shared_ptr<Context> context) {
  Device& device = device_at(context->device);
  REQUIRE(device.streams.size() < kMaxStreams, kNoStreams, "the device has %zu streams already",
          kMaxStreams);
  auto stream = std::make_shared<Stream>();
  stream->context = context;
  stream->saturates = device.saturation_mode == 0;
  device.streams.push_back(stream);
  publish(stream);
  return stream;
}

std::shared_ptr<Stream> own_stream(Handle handle) {
  auto context = current_context();
  if (!handle) return context->default_stream;
  auto stream = find<Stream>(handle);
  REQUIRE(stream->context == context, kWrongContext,
          "the stream belongs to another context (device %d; this thread is on device %d)",
          stream->context->device, context->device);
  return stream;
}

Streams streams_of(const Context& context) {
  Streams streams = device_at(context.device).streams;
  std::erase_if(streams, [&](const auto& stream) { return stream->context.get() != &context; });
  return streams;
}

bool abort_streams(const Streams& streams, int code, Deadline deadline) {
  for (auto& stream : streams) {
    ++stream->aborts;
    stream->abort_code = code;
    stream->aborting = !stream->queue.empty();
    stream->failure = {};
    stream->has_work.notify_one();
  }
  announce();
  for (auto& stream : streams) {
    if (!wait([&] { return !stream->aborting; }, deadline)) return false;
  }
  return true;
}

Deadline after_timeout(int milliseconds) {
  REQUIRE(milliseconds == -1 || milliseconds > 0, kParameter, "a timeout is -1 or positive, not %d",
          milliseconds);
  return after(milliseconds / 1e3);
}

void forbid_blocking_during_capture() {
  constexpr int kGlobal = 0, kRelaxed = 2;
  if (self().capture_mode == kRelaxed) return;
  for (auto& stream : device_at(current_context()->device).streams) {
    auto& model = stream->capture;
    if (!model || model->mode == kRelaxed) continue;
    if (model->thread == &self() || (model->mode == kGlobal && self().capture_mode == kGlobal)) {
      stream->forbid_capture();
    }
  }
}

}  // namespace fake
