#include "driver/cann/hccl/launch_status.h"

#include <utility>

namespace npu::cann {

using driver::Stage;
using driver::steady_now;

void LaunchStatus::start_now() const {
  const std::lock_guard lock(mutex_);
  if (stage_ != Stage::kQueued) return;
  started_ = steady_now();
  stage_ = Stage::kRunning;
}

void LaunchStatus::enclose(const std::function<void()>& enqueue) {
  Device& device = stream_.device();
  std::shared_ptr<Events> events(new Events{{device, Event::kTimed}, {device, Event::kTimed}});
  events->start.record(stream_);
  enqueue();
  events->end.record(stream_);
  const std::lock_guard lock(mutex_);
  if (!has_ended()) events_ = std::move(events);
}

Stage LaunchStatus::stage() const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Events> events = events_;
  lock.unlock();
  if (!events) return stage_;
  try {
    if (stage_ == Stage::kQueued && events->start.has_happened()) start_now();
    if (stage_ != Stage::kRunning || !events->end.has_happened()) return stage_;
    const std::chrono::duration<double, std::milli> duration(
        events->start.milliseconds_until(events->end));
    lock.lock();
    if (has_ended()) return stage_;
    // It may have ended well before this look, so only the duration is exact.
    ended_ = steady_now();
    started_ = ended_.load() - duration_cast<driver::Timeout>(duration);
    events_.reset();
    stage_ = Stage::kDone;
  } catch (const Error&) {
    // A card that cannot say leaves the operation to its deadline.
  }
  return stage_;
}

driver::Timeout LaunchStatus::started_at() const {
  if (stage_ == Stage::kQueued) stage();
  return started_;
}

bool LaunchStatus::abandon() {
  const std::lock_guard lock(mutex_);
  if (has_ended()) return false;
  ended_ = steady_now();
  stage_ = Stage::kFailed;
  return std::exchange(events_, nullptr) != nullptr || has_parts_;
}

}  // namespace npu::cann
