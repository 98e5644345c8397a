// Streams, callbacks, capture, timeouts and overflow.
#include <pthread.h>

#include <cstring>
#include <utility>

#include "core/device.h"

namespace fake {
namespace {

constexpr u32 kLeastPriority = 7;

using Callback = void (*)(void*);

// Callbacks whose turn has come, by the thread that subscribed to run them.
auto& reports = *new std::map<u64, std::deque<std::function<void()>>>;

void run_callback(Callback callback, void* argument) {
  Unlocked unlocked;
  self().in_callback = true;
  callback(argument);
  self().in_callback = false;
}

void destroy_stream(Handle handle, bool waits) {
  auto stream = own_stream(handle);
  REQUIRE(stream != stream->context->default_stream, kParameter,
          "the default stream cannot be destroyed");
  stream->forbid_capture();
  if (waits) wait([&] { return stream->queue.empty() || stream->context->failure.code; });
  stream->close();
}

void synchronize_stream(Handle handle, int milliseconds) {
  own_stream(handle)->synchronize(after_timeout(milliseconds));
  note(handle ? "blocks=1" : "blocks=1 default=1");
}

void require_capture_mode(int mode) {
  REQUIRE(mode >= 0 && mode <= 2, kParameter, "there is no capture mode %d", mode);
}

std::shared_ptr<Stream> overflow_stream(Handle handle) {
  auto stream = own_stream(handle);
  REQUIRE(stream->saturates, kUnsupported, "the stream was not created in saturation mode");
  return stream;
}

}  // namespace

API aclrtCreateStream(Handle* stream) {
  return serve(__func__, [&] { DEREF(stream) = create_stream(current_context())->handle; });
}

API aclrtDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return serve(__func__, [&] {
    if (least) *least = kLeastPriority;
    if (greatest) *greatest = 0;
  });
}

API aclrtCreateStreamWithConfig(Handle* stream, u32 priority, u32 flags) {
  return serve(__func__, [&] {
    REQUIRE(flags <= 3, kParameter, "the flags %#x are not known", flags);
    DEREF(stream) = create_stream(current_context())->handle;
    note(format("stream=%p priority=%u", *stream, std::min(priority, kLeastPriority)));
  });
}

API aclrtDestroyStream(Handle stream) {
  return serve(__func__, [&] { destroy_stream(stream, true); });
}

API aclrtDestroyStreamForce(Handle stream) {
  return serve(__func__, [&] { destroy_stream(stream, false); });
}

API aclrtStreamQuery(Handle handle, int* status) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    stream->forbid_capture();
    DEREF(status) = !stream->queue.empty() || stream->context->failure.code;
  });
}

API aclrtSynchronizeStream(Handle stream) {
  return serve(__func__, [&] { synchronize_stream(stream, -1); });
}

API aclrtSynchronizeStreamWithTimeout(Handle stream, int milliseconds) {
  return serve(__func__, [&] { synchronize_stream(stream, milliseconds); });
}

API aclrtGetStreamAvailableNum(u32* count) {
  return serve(__func__, [&] {
    DEREF(count) = kMaxStreams - device_at(current_context()->device).streams.size();
  });
}

API aclrtSetStreamFailureMode(Handle handle, u64 mode) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    REQUIRE(mode <= 1, kParameter, "there is no failure mode %zu", mode);
    REQUIRE(!std::exchange(stream->failure_mode_set, true), kParameter,
            "the stream's failure mode is set already");
    if (mode) stream->context->stops_on_failure = true;
  });
}

API aclrtLaunchHostFunc(Handle handle, Callback callback, void* argument) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    REQUIRE(callback, kParameter, "the callback is null");
    REQUIRE(!stream->subscriber, kParameter, "the stream has a subscriber for the older callbacks");
    stream->has_host_functions = true;
    stream->enqueue({[=](Stream&) { run_callback(callback, argument); }});
  });
}

API aclrtSubscribeReport(u64 thread, Handle handle) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    REQUIRE(!stream->subscriber && !stream->has_host_functions, kParameter,
            "the stream has a subscriber or host functions already");
    stream->subscriber = thread;
  });
}

API aclrtUnSubscribeReport(u64 thread, Handle handle) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    REQUIRE(stream->subscriber == thread, kParameter, "the thread is not the stream's subscriber");
    stream->subscriber = 0;
  });
}

API aclrtLaunchCallback(Callback callback, void* argument, int blocks, Handle handle) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    REQUIRE(callback && (blocks == 0 || blocks == 1), kParameter, "a null callback or a bad mode");
    REQUIRE(stream->subscriber, kParameter, "no thread has subscribed to the stream");
    stream->enqueue({[=, thread = stream->subscriber](Stream& running) {
      auto done = std::make_shared<bool>();
      reports[thread].push_back([=] {
        run_callback(callback, argument);
        *done = true;
        announce();
      });
      announce();
      running.block([&] { return *done || !blocks; });
    }});
  });
}

API aclrtProcessReport(int milliseconds) {
  return serve(__func__, [&] {
    auto& mine = reports[pthread_self()];
    if (!wait([&] { return !mine.empty(); }, after_timeout(milliseconds)))
      fail(107012, "no callback came");
    auto report = std::move(mine.front());
    mine.pop_front();
    report();
  });
}

API aclmdlRICaptureBegin(Handle handle, int mode) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    REQUIRE(!machine().is_first_generation, kUnsupported, "this product has no capture");
    REQUIRE(handle && !stream->capture, kParameter,
            "the stream is the default one or being captured");
    require_capture_mode(mode);
    auto model = stream->capture = std::make_shared<Model>();
    model->origin = stream.get();
    model->thread = &self();
    model->context = stream->context->handle;
    model->mode = mode;
    publish(model);
  });
}

API aclmdlRICaptureEnd(Handle handle, Handle* result) {
  return serve(__func__, [&] {
    auto stream = own_stream(handle);
    auto model = stream->capture;
    REQUIRE(model && model->origin == stream.get(), kParameter, "no capture began on the stream");
    REQUIRE(model->mode == 2 || model->thread == &self(), kCapturing,
            "another thread began the capture");
    for (auto& joined : streams_of(*stream->context)) {
      if (joined->capture == model) joined->capture = nullptr;
    }
    model->origin = nullptr;
    if (model->invalidated) {
      retire(model->handle);
      fail(kCapturing, "the capture was invalidated");
    }
    DEREF(result) = model->handle;
  });
}

API aclmdlRICaptureGetInfo(Handle handle, int* status, Handle* result) {
  return serve(__func__, [&] {
    auto model = own_stream(handle)->capture;
    if (status) *status = model ? 1 + model->invalidated : 0;
    if (result) *result = model ? model->handle : nullptr;
  });
}

API aclmdlRICaptureThreadExchangeMode(int* mode) {
  return serve(__func__, [&] {
    require_capture_mode(DEREF(mode));
    std::swap(*mode, self().capture_mode);
  });
}

API aclmdlRIExecuteAsync(Handle handle, Handle stream) {
  return serve(__func__, [&] {
    auto model = find<Model>(handle);
    REQUIRE(!model->origin, kParameter, "the capture has not ended");
    REQUIRE(model->context == current_context()->handle, kWrongContext,
            "the model belongs to another context");
    Task replay{[model](Stream& running) {
      for (auto& task : model->tasks) task.run(running);
    }};
    for (auto& region : model->regions) {
      replay.uses.push_back(region.lock());
      REQUIRE(replay.uses.back(), kParameter, "memory that the model uses was freed");
    }
    own_stream(stream)->enqueue(std::move(replay));
  });
}

API aclmdlRIDestroy(Handle handle) {
  return serve(__func__, [&] {
    REQUIRE(!find<Model>(handle)->origin, kParameter, "the capture has not ended");
    retire(handle);
  });
}

API aclrtSetOpExecuteTimeOut(u32 seconds) {
  return serve(__func__, [&] {
    require_initialised();
    note(format("seconds=%u", seconds));
  });
}

API aclrtSetOpExecuteTimeOutV2(u64 microseconds, u64* actual) {
  return serve(__func__, [&] {
    require_initialised();
    DEREF(actual) = microseconds;
    note(format("microseconds=%zu", microseconds));
  });
}

API aclrtSetOpWaitTimeout(u32 seconds) {
  return serve(__func__, [&] {
    require_initialised();
    machine().event_wait_seconds = seconds;
    note(format("seconds=%u", seconds));
  });
}

API aclrtSetDeviceSatMode(int mode) {
  return serve(__func__, [&] {
    REQUIRE(mode == 0 || mode == 1, kParameter, "there is no overflow mode %d", mode);
    REQUIRE(mode == 1 || !machine().is_950, kUnsupported, "this product cannot saturate");
    device_at(current_context()->device).saturation_mode = mode;
    note(format("mode=%d", mode));
  });
}

API aclrtGetDeviceSatMode(int* mode) {
  return serve(__func__,
               [&] { DEREF(mode) = device_at(current_context()->device).saturation_mode; });
}

API aclrtSetStreamOverflowSwitch(Handle stream, u32 on) {
  return serve(__func__, [&] {
    REQUIRE(on <= 1, kParameter, "the switch is 0 or 1");
    overflow_stream(stream)->overflow_switch = on;
  });
}

API aclrtGetOverflowStatus(void* status, size_t size, Handle handle) {
  return serve(__func__, [&] {
    auto stream = overflow_stream(handle);
    REQUIRE(size == 64, kParameter, "the status has 64 bytes, not %zu", size);
    Task task;
    char* out = device_memory(status, size, stream->context->device, task.uses);
    task.run = [=](Stream& running) {
      memset(out, 0, size);
      out[0] = device_at(running.context->device).overflowed;
    };
    stream->enqueue(std::move(task));
  });
}

API aclrtResetOverflowStatus(Handle stream) {
  return serve(__func__, [&] {
    overflow_stream(stream)->enqueue(
        {[](Stream& running) { device_at(running.context->device).overflowed = false; }});
  });
}

}  // namespace fake
