// Streams and events of a card. Work that an abort has dropped counts as ended.
#pragma once

#include "driver/cann/runtime/device.h"

namespace npu::cann {

class Stream final : public driver::Stream {
 public:
  explicit Stream(Device& device, driver::Priority priority = driver::Priority::kNormal);
  Stream(const Stream&) = delete;
  ~Stream() override;

  void wait(const driver::Event& event) override;
  void copy(void* destination, const void* source, size_t bytes, driver::CopyKind kind) override;
  bool query() override;
  bool synchronize(driver::Timeout timeout) override;

  // Drops this stream's work, and no other's.
  void abort();
  Device& device() const { return device_; }
  Handle handle() override { return handle_; }

 private:
  friend class Event;

  Device& device_;
  Handle handle_ = nullptr;
  const std::shared_ptr<std::atomic<uint64_t>> aborts_ = std::make_shared<std::atomic<uint64_t>>(0);
};

class Event final : public driver::Event {
 public:
  enum Kind : uint32_t {
    kPlain = kEventSync | kEventProgress,
    kTimed = kPlain | kEventTimeline,
    kShared = kEventIpc
  };

  Event(Device& device, Kind kind);
  Event(Device& device, const std::string& shared_handle);
  Event(const Event&) = delete;
  ~Event() override;

  void record(driver::Stream& stream) override;
  bool query() const override { return is_void() || has_happened() || device_.is_stopped(); }
  bool synchronize(driver::Timeout timeout) const override;
  double milliseconds_until(const driver::Event& end) const override;
  std::string export_handle() const override;

  // Whether the stream has really come this far.
  bool has_happened() const;

 private:
  friend class Stream;

  // Whether there is no record to wait for.
  bool is_void() const;

  Device& device_;
  const Kind kind_;
  Handle handle_ = nullptr;

  mutable std::mutex mutex_;
  std::shared_ptr<std::atomic<uint64_t>> stream_aborts_;  // Null until it has been recorded.
  uint64_t aborts_at_record_ = 0;                         // The stream's and the device's.
};

}  // namespace npu::cann
