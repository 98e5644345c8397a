// Follows an operation by an event before it and one after it. Safe to use from any thread.
#pragma once

#include "driver/api/communicator.h"
#include "driver/cann/runtime/stream.h"

namespace npu::cann {

class LaunchStatus final : public driver::LaunchStatus {
 public:
  explicit LaunchStatus(Stream& stream) : stream_(stream) {}

  driver::Stage stage() const override;
  driver::Timeout started_at() const override;
  driver::Timeout ended_at() const override { return ended_.load(); }

  // Waiting for peers to connect is part of the operation.
  void start_now() const;
  void enclose(const std::function<void()>& enqueue);
  // For one that takes several calls, so that some may be on the stream when a later one fails.
  void expect_parts() { has_parts_ = true; }
  // Fails it, unless it has ended. Returns whether it had not, and is on its stream.
  bool abandon();

  // As last seen.
  bool has_ended() const { return stage_.load() >= driver::Stage::kDone; }
  Stream& stream() const { return stream_; }

 private:
  struct Events {
    Event start, end;
  };

  Stream& stream_;
  mutable std::atomic<driver::Stage> stage_{driver::Stage::kQueued};
  mutable std::atomic<driver::Timeout> started_{}, ended_{};
  std::atomic<bool> has_parts_{false};

  // Not held while the vendor is called, since a failed call leads to abandon().
  mutable std::mutex mutex_;
  mutable std::shared_ptr<Events> events_;  // Dropped at the end: a card has only so many.
};

}  // namespace npu::cann
