// The runtime half of the seam: devices, memory, streams and events, shaped after a card.
//
// Every call may come from any thread; a driver whose vendor binds threads to devices does that
// itself. Errors are thrown as npu::Error. Nothing blocks without a timeout argument.
#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "driver/api/fault.h"

namespace npu::driver {

using Timeout = std::chrono::nanoseconds;

// The time on the steady clock, which launch statuses use.
inline Timeout steady_now() {
  return std::chrono::steady_clock::now().time_since_epoch();
}

class Event;

enum class CopyKind { kHostToDevice, kDeviceToHost, kDeviceToDevice };

// Which stream's waiting work a card starts first. Running work is never interrupted.
enum class Priority { kNormal, kHigh };

// Work on a stream runs in the order it was enqueued.
class Stream {
 public:
  virtual ~Stream() = default;

  // Later work waits for the event's latest record. The caller does not.
  virtual void wait(const Event& event) = 0;
  // Host memory must be pinned, and both buffers must last until the stream has passed the copy.
  virtual void copy(void* destination, const void* source, size_t bytes, CopyKind kind) = 0;
  // Whether all work has ended, well or not.
  virtual bool query() = 0;
  // Waits for that; false if the timeout came first. Failures are in the device's Fault.
  [[nodiscard]] virtual bool synchronize(Timeout timeout) = 0;
  // What the vendor's library calls this stream.
  virtual void* handle() { return this; }
};

// A position on a stream. One that was never recorded counts as reached.
class Event {
 public:
  virtual ~Event() = default;

  // The stream must be of the event's device; a stream of any device may wait for it.
  virtual void record(Stream& stream) = 0;
  virtual bool query() const = 0;
  [[nodiscard]] virtual bool synchronize(Timeout timeout) const = 0;
  // Both events must have been created with timing, and reached.
  virtual double milliseconds_until(const Event& end) const = 0;
  // When it was reached, on a clock of the device. The same conditions apply.
  virtual std::chrono::microseconds timestamp() const { throw unsupported("An event's time"); }
  // Of an event from create_shared_event(): at most 64 bytes for import_event(), valid while the
  // event exists.
  virtual std::string export_handle() const { throw unsupported("Sharing an ordinary event"); }
};

struct MemoryInfo {
  size_t free;
  size_t total;
};

// What a block carved out of an allocation must respect.
struct MemoryRules {
  size_t padding;                  // Bytes that kernels may touch behind a block.
  size_t granularity;              // Of reserve() and map().
  bool can_export_ranges = false;  // export_memory() also takes a whole result of reserve().
  size_t usual_piece = 20 << 20;   // Worth a call of map(). Smaller pieces waste less memory.
};

struct Properties {
  int64_t cube_cores;
  int64_t vector_cores;
  int64_t l2_bytes;
  std::string uuid;  // The same in every process that uses the device. Empty if unknown.
};

struct MemoryRange {
  void* data;
  size_t bytes;
};

enum class TestResult { kPassed, kNotRun, kFaulty };

class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual Properties properties() const = 0;
  // In percent.
  virtual int utilization() const { throw unsupported("Reading a device's utilization"); }
  virtual bool can_access(const Device& peer) const = 0;
  virtual MemoryInfo memory_info() const = 0;
  virtual MemoryRules memory_rules() const = 0;

  // Null when memory is short. Only the driver's own operators may dereference the result.
  virtual void* allocate(size_t bytes) = 0;
  // Immediate: no queued work may still use the memory.
  virtual void free(void* memory) = 0;

  // Virtual memory: an address range, backed piece by piece. Null or false when short.
  virtual void* reserve(size_t bytes) = 0;
  [[nodiscard]] virtual bool map(void* piece, size_t bytes) = 0;
  virtual void unmap(void* piece) = 0;
  virtual void release(void* range) = 0;

  // Done on return, and ordered after no stream. The host memory need not be pinned.
  virtual void copy(void* destination, const void* source, size_t bytes, CopyKind kind) = 0;

  virtual std::unique_ptr<Stream> create_stream(Priority priority = Priority::kNormal) = 0;
  virtual std::unique_ptr<Event> create_event(bool timing) = 0;

  // Sharing with this user's other processes on this machine. A whole result of allocate() is
  // exported once, and a process imports a key once. Each side closes the key, importers first.
  virtual std::string export_memory(void* memory, size_t bytes) = 0;
  virtual void* import_memory(const std::string& key) = 0;
  virtual void close_memory(const std::string& key) = 0;
  // Such events have no timing. Any process that has one may record it.
  virtual std::unique_ptr<Event> create_shared_event() = 0;
  virtual std::unique_ptr<Event> import_event(const std::string& handle) = 0;

  // Recovery, in this order. The abort drops all work and fails the device's communicators.
  virtual std::vector<MemoryRange> bad_memory() = 0;
  virtual void abort(const Error& reason) = 0;
  virtual void repair() = 0;
  // The vendor's own stress test, where there is one. It blocks for as long as it likes.
  virtual TestResult test_cores(MemoryRange /*workspace*/) { return TestResult::kNotRun; }

  Fault& fault() { return fault_; }

 private:
  Fault fault_;
};

}  // namespace npu::driver
