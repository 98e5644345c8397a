#include <atomic>

#include "acl/shared.h"
#include "core/device.h"

namespace fake {
namespace {

enum : u32 { kSync = 0x1, kProgress = 0x2, kTiming = 0x8, kExternal = 0x20, kIpc = 0x40 };

struct Counters {
  std::atomic<u64> recorded;
  std::atomic<u64> reached;
};

// One recording of an event.
struct Mark {
  bool reached() const { return shared ? (*shared)->reached >= ticket : done; }
  bool over() const { return dropped || reached(); }

  std::shared_ptr<Stream> stream;
  std::shared_ptr<Model> capture;
  std::shared_ptr<Shared<Counters>> shared;
  u64 ticket = 0;
  bool done = false;
  bool dropped = false;  // By a stream abort: the host sees it end, waiting streams do not.
  Clock::time_point time;
};

struct Event : Object {
  static constexpr auto kName = "event";

  std::shared_ptr<Mark> latest() const {
    if (!shared) return mark;
    auto theirs = std::make_shared<Mark>();
    theirs->shared = shared;
    theirs->ticket = (*shared)->recorded;
    return theirs;
  }

  int device;
  u32 flags;
  bool extended;
  std::shared_ptr<Mark> mark = std::make_shared<Mark>();
  std::shared_ptr<Shared<Counters>> shared;
};

struct IpcEventHandle {
  Whereabouts where;
  char unused[48];
};

std::shared_ptr<Event> create_event(u32 flags, bool extended) {
  int device = current_context()->device;
  REQUIRE(!(flags & ~(kSync | kProgress | kTiming)) || flags == (extended ? kIpc : kExternal),
          kParameter, "the flags %#x do not go together here", flags);
  REQUIRE(extended || device_at(device).events < 65536, kNoEvents, "the device has no event left");
  device_at(device).events += !extended;
  auto event = std::make_shared<Event>();
  event->device = device;
  event->flags = flags;
  event->extended = event->mark->done = extended;
  publish(event);
  return event;
}

std::shared_ptr<Event> event_on(Handle handle, const Stream& stream) {
  auto event = find<Event>(handle);
  REQUIRE(event->device == stream.context->device, kWrongContext,
          "the event is of device %d and the stream of device %d", event->device,
          stream.context->device);
  return event;
}

std::shared_ptr<Mark> mark_for_host(Handle handle) {
  current_context();
  auto mark = find<Event>(handle)->latest();
  if (mark->capture && mark->capture->origin) mark->capture->origin->forbid_capture();
  return mark;
}

// Nobody announces what another process does, so waits for its events wake up to look.
Deadline next_look(const Mark& mark, Deadline deadline) {
  return mark.shared ? std::min(deadline, after(0.005)) : deadline;
}

void synchronize_event(Handle handle, int milliseconds) {
  Deadline deadline = after_timeout(milliseconds);
  auto mark = mark_for_host(handle);
  auto over = [&] { return mark->over(); };
  if (mark->stream) mark->stream->await(over, deadline, kEventTimeout);
  while (mark->shared && !wait(over, next_look(*mark, deadline))) {
    if (Clock::now() >= deadline) fail(kEventTimeout, "the wait timed out");
  }
  note("blocks=1");
}

}  // namespace

API aclrtCreateEventWithFlag(Handle* event, u32 flags) {
  return serve(__func__, [&] { DEREF(event) = create_event(flags, false)->handle; });
}

API aclrtCreateEventExWithFlag(Handle* result, u32 flags) {
  return serve(__func__, [&] {
    auto event = create_event(flags, true);
    if (flags == kIpc) event->shared = std::make_shared<Shared<Counters>>();
    DEREF(result) = event->handle;
  });
}

API aclrtDestroyEvent(Handle handle) {
  return serve(__func__, [&] {
    current_context();
    auto event = find<Event>(handle);
    device_at(event->device).events -= !event->extended;
    retire(handle);
  });
}

API aclrtRecordEvent(Handle handle, Handle stream_handle) {
  return serve(__func__, [&] {
    auto stream = own_stream(stream_handle);
    auto event = event_on(handle, *stream);
    // Streams may already be waiting for the first recording of a plain event.
    auto mark = event->extended || event->mark->stream ? std::make_shared<Mark>() : event->mark;
    auto shared = event->shared;
    u64 ticket = shared ? (*shared)->recorded + 1 : 0;
    stream->enqueue({[](Stream&) {},
                     {},
                     [=](int abort_code) {
                       (abort_code == kStreamAborted ? mark->dropped : mark->done) = true;
                       mark->time = Clock::now();
                       if (shared && (*shared)->reached < ticket) (*shared)->reached = ticket;
                     }});
    if (shared) (*shared)->recorded = ticket;
    mark->stream = stream;
    mark->capture = stream->capture;
    event->mark = mark;
  });
}

API aclrtStreamWaitEvent(Handle stream_handle, Handle handle) {
  return serve(__func__, [&] {
    auto stream = own_stream(stream_handle);
    auto event = find<Event>(handle);
    REQUIRE(event->flags & (kSync | kExternal | kIpc), kParameter, "the event lacks the sync flag");
    auto mark = event->latest();
    if (mark->capture && mark->capture->origin) stream->capture = mark->capture;
    stream->enqueue({[mark](Stream& running) {
      Deadline deadline = after(machine().event_wait_seconds);
      while (!running.block([&] { return mark->reached(); }, next_look(*mark, deadline))) {
        if (Clock::now() >= deadline) fail(kWaitTimeout, "the wait for an event timed out");
      }
    }});
  });
}

API aclrtResetEvent(Handle handle, Handle stream_handle) {
  return serve(__func__, [&] {
    auto stream = own_stream(stream_handle);
    auto event = event_on(handle, *stream);
    REQUIRE(!event->extended, kParameter, "an Ex event cannot be reset");
    stream->enqueue({[](Stream&) {}});
    if (event->mark->stream) event->mark = std::make_shared<Mark>();
  });
}

API aclrtQueryEventStatus(Handle event, int* status) {
  return serve(__func__, [&] { DEREF(status) = mark_for_host(event)->over(); });
}

API aclrtSynchronizeEvent(Handle event) {
  return serve(__func__, [&] { synchronize_event(event, -1); });
}

API aclrtSynchronizeEventWithTimeout(Handle event, int milliseconds) {
  return serve(__func__, [&] { synchronize_event(event, milliseconds); });
}

API aclrtEventElapsedTime(float* milliseconds, Handle start, Handle end) {
  return serve(__func__, [&] {
    auto time_of = [](Handle event) {
      auto mark = mark_for_host(event);
      REQUIRE(find<Event>(event)->flags & kTiming, kParameter, "an event lacks the timing flag");
      REQUIRE(mark->stream && mark->done, kParameter, "an event is unrecorded or pending");
      return mark->time;
    };
    DEREF(milliseconds) =
        std::chrono::duration<float, std::milli>(time_of(end) - time_of(start)).count();
  });
}

API aclrtIpcGetEventHandle(Handle handle, IpcEventHandle* result) {
  return serve(__func__, [&] {
    auto event = find<Event>(handle);
    REQUIRE(event->shared, kParameter, "the event lacks the IPC flag");
    DEREF(result) = {event->shared->where(), {}};
  });
}

API aclrtIpcOpenEventHandle(IpcEventHandle theirs, Handle* result) {
  return serve(__func__, [&] {
    auto shared = std::make_shared<Shared<Counters>>(theirs.where);
    auto event = create_event(kIpc, true);
    event->shared = shared;
    DEREF(result) = event->handle;
  });
}

}  // namespace fake
