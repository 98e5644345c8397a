#include "driver/cann/stream.h"

#include <algorithm>
#include <thread>

namespace npu::cann {
namespace {

constexpr uint32_t kFastLaunchAndSync = 3;
constexpr uint64_t kStopOnFailure = 1;

// The runtime logs every wait that expires as an error. So after one, a thread polls for a while.
// It still synchronises now and then, since nothing else reports a failed task.
constexpr auto kQuietTime = std::chrono::seconds(1);
constexpr auto kQuietPoll = std::chrono::microseconds(100);
thread_local std::chrono::steady_clock::time_point quiet_until;

template <typename Call>
bool await(Device& device, const Call& call, Handle what, driver::Timeout timeout,
           const auto& is_pending) {
  const auto start = std::chrono::steady_clock::now();
  if (timeout > driver::Timeout() && start < quiet_until) {
    for (auto pause = kQuietPoll; is_pending(); pause = std::min(2 * pause, 10 * kQuietPoll)) {
      const auto now = std::chrono::steady_clock::now();
      if (now - start >= timeout) return false;
      if (now >= quiet_until || device.is_stopped()) break;
      std::this_thread::sleep_for(pause);
    }
    if (device.is_stopped()) return true;
  }
  const int64_t milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  device.bind();
  const int code =
      call.unchecked(what, static_cast<int32_t>(std::clamp<int64_t>(milliseconds, 1, INT32_MAX)));
  if (code == kStreamWaitExpired || code == kEventWaitExpired) {
    aclGetRecentErrMsg.unchecked();  // Or it would turn up in a later error.
    quiet_until = std::chrono::steady_clock::now() + kQuietTime;
    return false;
  }
  device.check(Library::kRuntime, call.name(), code);
  return true;
}

}  // namespace

Stream::Stream(Device& device) : device_(device) {
  device.bind();
  aclrtCreateStreamWithConfig(&handle_, /*priority=*/0, kFastLaunchAndSync);
  // By default, later work would go on with the output of a failed task.
  aclrtSetStreamFailureMode(handle_, kStopOnFailure);
  if (device.saturates()) aclrtSetStreamOverflowSwitch(handle_, 1);
}

Stream::~Stream() {
  if (device_.is_inherited()) return;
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
  // Only a synchronisation tells whether the work went well.
  return is_pending == 0 && synchronize({});
}

bool Stream::synchronize(driver::Timeout timeout) {
  const auto is_pending = [&] {
    int32_t status = 0;
    return device_.run(aclrtStreamQuery, handle_, &status) && status != 0;
  };
  return device_.is_stopped() ||
         await(device_, aclrtSynchronizeStreamWithTimeout, handle_, timeout, is_pending);
}

void Stream::abort() {
  device_.expect_abort();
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
  const auto is_pending = [&] { return !is_void() && !has_happened(); };
  return is_void() || device_.is_stopped() ||
         await(device_, aclrtSynchronizeEventWithTimeout, handle_, timeout, is_pending);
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
