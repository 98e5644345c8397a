// What streams, events and memory know of a capture in progress: which streams it has, and where
// on them the next step goes. core/graph/capture.h adds the steps.
//
// Threads: any, as autograd's do. One mutex guards all captures. The allocator takes it under its
// own, so nothing is allocated or freed while it is held.
#pragma once

#include <map>
#include <thread>

#include "core/check/extent.h"
#include "core/check/sanitizer.h"
#include "core/runtime/errors.h"
#include "core/runtime/stream.h"

namespace npu {

class StreamCapture;

template <typename... Parts>
Error graph_error(Code code, const Parts&... parts) {
  return {Module::kGraph, code, concat(parts...)};
}

struct Dependency {
  size_t node;
  c10::StreamId stream;      // The node's.
  bool is_detached = false;  // On the work beside that stream.
};

// A position on a captured stream, which is what an event records there.
struct CaptureMark {
  std::weak_ptr<StreamCapture> capture;  // Expired once that has ended.
  std::vector<Dependency> after;
};

class StreamCapture : public std::enable_shared_from_this<StreamCapture> {
 public:
  virtual ~StreamCapture() = default;

  // Null unless the stream is being captured. That costs one load while no stream is.
  static std::shared_ptr<StreamCapture> of(c10::Stream stream);

  // Throws "<what> is not possible while a graph is being captured. <advice>". As on a card, the
  // capture is then lost.
  [[noreturn]] void refuse(std::string_view what, std::string_view advice = "");
  void invalidate(std::string reason);

  c10::Stream origin() const { return origin_; }

  // For each tensor that a step names.
  virtual void will_use(const at::Tensor& tensor, const Extent& extent, Access access) = 0;
  // For the sanitizer, which checks a replay as one operation.
  virtual void will_check(std::span<const sanitizer::Operand> operands) = 0;
  // Whether the memory was allocated in this capture.
  virtual bool has_allocated(const void* data) const = 0;
  virtual void add_copy(c10::Stream stream, void* destination, const void* source, size_t bytes,
                        driver::CopyKind kind) = 0;

  // For events. Waiting for a mark of a capture draws the stream into that capture.
  static std::shared_ptr<const CaptureMark> mark(c10::Stream stream);
  static void wait(const CaptureMark& mark, c10::Stream stream);
  // For a stream that changes hands.
  static void leave(c10::Stream stream);
  // Whether some capture has changed these bytes, and will undo that.
  static bool will_restore(const Extent& extent);
  // The capture, if any, that forbids this thread to synchronise the device.
  static std::shared_ptr<StreamCapture> barring_synchronization(DeviceIndex device);

 protected:
  // A global capture also keeps other threads from synchronising the device.
  StreamCapture(c10::Stream origin, bool is_global) : origin_(origin), is_global_(is_global) {}

  virtual bool has_saved(const Extent& extent) = 0;

  static std::mutex& mutex();
  bool has_stream(c10::Stream stream) const;
  void free_streams();
  // These need the mutex.
  void take_origin();
  std::vector<Dependency>& frontier_of(c10::Stream stream);

  const c10::Stream origin_;
  std::map<size_t, std::vector<c10::Storage>> in_use_;  // By node.
  std::optional<std::string> invalidation_;

 private:
  const bool is_global_;
  const std::thread::id thread_ = std::this_thread::get_id();
};

bool is_any_capturing();

// For a call that makes the program wait for the stream.
void refuse_waiting_in_capture(c10::Stream stream, std::string_view what);

// Has the sanitizer check the operands now or, in a capture, at each replay.
void check_races(const sanitizer::Operation& operation,
                 std::span<const sanitizer::Operand> operands);

// As the driver's copy on a stream, but one that can be captured.
void enqueue_copy(c10::Stream stream, void* destination, const void* source, size_t bytes,
                  driver::CopyKind kind);

}  // namespace npu
