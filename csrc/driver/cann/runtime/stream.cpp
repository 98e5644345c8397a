#include "driver/cann/runtime/stream.h"

#include <algorithm>
#include <thread>

namespace npu::cann {
namespace {

// Work that has ended is synchronised within this, even on a loaded machine.
constexpr int32_t kSettlingMilliseconds = 100;
constexpr auto kSpinTime = std::chrono::microseconds(100);
constexpr auto kLongestPause = std::chrono::milliseconds(1);
constexpr auto kCheckInterval = std::chrono::milliseconds(20);

// Only a synchronisation tells whether work went well. False if more has been enqueued meanwhile.
template <typename Call>
bool settle(Device& device, const Call& call, Handle what) {
  device.bind();
  const int code = call.unchecked(what, kSettlingMilliseconds);
  if (code == kStreamWaitExpired || code == kEventWaitExpired) {
    aclGetRecentErrMsg.unchecked();  // Or it would turn up in a later error.
    return false;
  }
  device.check(Library::kRuntime, call.name(), code);
  return true;
}

// The runtime logs each of its waits that expires as an error, and spends its one snapshot of stuck
// streams on the first. So waits poll. True if the work has ended, or a failed task has stopped it.
bool await(Device& device, driver::Timeout timeout, const auto& has_ended) {
  const driver::Timeout start = driver::steady_now();
  for (driver::Timeout next_check = std::min<driver::Timeout>(timeout, kCheckInterval);;) {
    if (device.is_stopped() || has_ended()) return true;
    const driver::Timeout waited = driver::steady_now() - start;
    if (waited >= next_check) {
      // A failed task may leave its stream pending for good, but any stream of the context reports
      // it. The default one is idle, since the driver never uses it.
      settle(device, aclrtSynchronizeStreamWithTimeout, nullptr);
      if (waited >= timeout) return device.is_stopped();
      next_check = std::min(timeout, waited + kCheckInterval);
    } else if (waited < kSpinTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<driver::Timeout>(waited / 8, kLongestPause));
    }
  }
}

// A smaller number goes first. A CANN that cannot name the range wants 0, the smallest, for all.
uint32_t priority_code(driver::Priority priority) {
  int32_t least = 0, greatest = 0;
  if (!aclrtDeviceGetStreamPriorityRange.exists() ||
      aclrtDeviceGetStreamPriorityRange.unchecked(&least, &greatest) != 0) {
    return 0;
  }
  return priority == driver::Priority::kHigh ? greatest : std::min(greatest + 1, least);
}

}  // namespace

Stream::Stream(Device& device, driver::Priority priority) : device_(device) {
  device.bind();
  aclrtCreateStreamWithConfig(&handle_, priority_code(priority), kFastLaunch | kFastSync);
  // By default, later work would go on with the output of a failed task.
  aclrtSetStreamFailureMode(handle_, kStopOnFailure);
  if (device.saturates()) aclrtSetStreamOverflowSwitch(handle_, 1);
}

Stream::~Stream() {
  if (device_.is_inherited()) return;
  device_.forget_stream(handle_);
  device_.bind();
  aclrtDestroyStreamForce.unchecked(handle_);
}

void Stream::wait(const driver::Event& event) {
  const auto& ours = static_cast<const Event&>(event);
  if (!ours.is_void()) device_.run(aclrtStreamWaitEvent, handle_, ours.handle_);
}

void Stream::copy(void* destination, const void* source, size_t bytes, driver::CopyKind kind) {
  if (bytes > 0)
    device_.run(aclrtMemcpyAsync, destination, bytes, source, bytes, copy_code(kind), handle_);
}

bool Stream::query() {
  int32_t is_pending = 0;
  if (!device_.run(aclrtStreamQuery, handle_, &is_pending) || device_.is_stopped()) return true;
  return is_pending == 0 && settle(device_, aclrtSynchronizeStreamWithTimeout, handle_);
}

bool Stream::synchronize(driver::Timeout timeout) {
  return await(device_, timeout, [&] { return query(); });
}

void Stream::abort() {
  device_.expect_stream_abort();
  ++*aborts_;
  device_.run(aclrtStreamAbort, handle_);
}

Event::Event(Device& device, Kind kind) : device_(device), kind_(kind) {
  device.bind();
  aclrtCreateEventExWithFlag(&handle_, kind);
}

Event::Event(Device& device, const std::string& shared_handle) : device_(device), kind_(kShared) {
  SharedEventHandle shared{};
  shared_handle.copy(shared.bytes, sizeof(shared.bytes));
  device.bind();
  aclrtIpcOpenEventHandle(shared, &handle_);
}

Event::~Event() {
  if (device_.is_inherited()) return;
  device_.bind();
  aclrtDestroyEvent.unchecked(handle_);
}

void Event::record(driver::Stream& stream) {
  const auto& ours = static_cast<Stream&>(stream);
  const uint64_t aborts = *ours.aborts_ + device_.abort_count();
  const bool is_recorded = device_.run(aclrtRecordEvent, handle_, ours.handle_);
  const std::lock_guard lock(mutex_);
  stream_aborts_ = is_recorded ? ours.aborts_ : nullptr;
  aborts_at_record_ = aborts;
}

bool Event::is_void() const {
  if (kind_ == kShared) return false;  // Another process may have recorded it.
  const std::lock_guard lock(mutex_);
  return !stream_aborts_ || *stream_aborts_ + device_.abort_count() != aborts_at_record_;
}

bool Event::has_happened() const {
  int32_t is_done = 0;
  return !is_void() && device_.run(aclrtQueryEventStatus, handle_, &is_done) && is_done != 0 &&
         !is_void();
}

bool Event::synchronize(driver::Timeout timeout) const {
  return await(device_, timeout, [&] {
    return is_void() ||
           (has_happened() && settle(device_, aclrtSynchronizeEventWithTimeout, handle_));
  });
}

double Event::milliseconds_until(const driver::Event& end) const {
  const auto& last = static_cast<const Event&>(end);
  if (kind_ != kTimed || last.kind_ != kTimed || !has_happened() || !last.has_happened()) {
    throw framework_error(Code::kParam,
                          "Both events must have been created with enable_timing=True, ",
                          "recorded, and reached. Call synchronize() on them first.");
  }
  float milliseconds = 0;
  device_.bind();
  aclrtEventElapsedTime(&milliseconds, handle_, last.handle_);
  return milliseconds;
}

std::string Event::export_handle() const {
  SharedEventHandle shared{};
  device_.bind();
  aclrtIpcGetEventHandle(handle_, &shared);
  return {shared.bytes, sizeof(shared.bytes)};
}

}  // namespace npu::cann
