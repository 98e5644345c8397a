// A capture in progress. Whoever would enqueue work on a captured stream adds a step here instead.
// The driver's streams know nothing of it, so the allocator and the watchdog may go on asking them.
//
// Threads: any may add steps, as autograd's do. One mutex guards all captures. The allocator takes
// it under its own, so nothing is allocated or freed while it is held.
#pragma once

#include <c10/util/FunctionRef.h>

#include <map>
#include <thread>

#include "core/graph_steps.h"
#include "core/memory_pool.h"
#include "core/stream.h"
#include "core/undo_log.h"

namespace npu {

class Capture;

// A position on a captured stream, which is what an event records there.
struct CaptureMark {
  std::weak_ptr<Capture> capture;  // Expired once that has ended.
  std::vector<Dependency> after;
};

// What a set of operators needs of captures. It is set when they are registered.
struct CaptureRules {
  // Whether kernels must run to learn their outputs. What they write is restored at the end.
  bool runs_work = false;
  // Where other libraries enqueue, if what they enqueue can be captured.
  void* (*native_handle)(c10::Stream stream) = nullptr;
};

CaptureRules& capture_rules();

class Capture : public std::enable_shared_from_this<Capture> {
 public:
  // A global capture also keeps other threads from synchronising the device.
  static std::shared_ptr<Capture> begin(c10::Stream origin, std::shared_ptr<MemoryPool> pool,
                                        bool is_global);
  // Frees the streams and restores memory. Then throws if the capture has been invalidated.
  Recording end();

  void add(c10::Stream stream, std::unique_ptr<Step> step);
  // The mark is the end of the step's work. `in_use` is held until `stream` waits for that.
  std::shared_ptr<const CaptureMark> add_detached(c10::Stream stream, std::unique_ptr<Step> step,
                                                  std::vector<c10::Storage> in_use);
  // Adds to the latest step, if that is a `Kind` on this stream, and else to a new one.
  template <typename Kind>
  void extend(c10::Stream stream, c10::function_ref<void(Kind&)> use) {
    extend(
        stream, typeid(Kind), [] { return std::unique_ptr<Step>(new Kind); },
        [&](Step& step) { use(static_cast<Kind&>(step)); });
  }
  void keep_pinned(c10::Storage storage);

  // For each tensor that a step names.
  void will_use(const at::Tensor& tensor, const Extent& extent, Access access);
  // Call before work that runs during the capture writes to a tensor.
  void will_write(const at::Tensor& tensor);
  // Whether the memory was allocated in this capture.
  bool has_allocated(const void* data) const;
  RandomPosition& stand_in_for(c10::GeneratorImpl& generator, uint64_t seed);

  // Throws "<what> is not possible while a graph is being captured. <advice>". As on a card, the
  // capture is then lost.
  [[noreturn]] void refuse(std::string_view what, std::string_view advice = "");
  void invalidate(std::string reason);

  c10::Stream origin() const { return origin_; }

  // For events. Waiting for a mark of a capture draws the stream into that capture.
  static std::shared_ptr<const CaptureMark> mark(c10::Stream stream);
  static void wait(const CaptureMark& mark, c10::Stream stream);
  // For a stream that changes hands.
  static void leave(c10::Stream stream);
  // Whether some capture has changed these bytes, and will undo that.
  static bool will_restore(const Extent& extent);
  // The capture, if any, that forbids this thread to synchronise the device.
  static std::shared_ptr<Capture> barring_synchronization(DeviceIndex device);

 private:
  Capture(c10::Stream origin, bool is_global) : origin_(origin), is_global_(is_global) {}

  void extend(c10::Stream stream, const std::type_info& kind,
              c10::function_ref<std::unique_ptr<Step>()> make, c10::function_ref<void(Step&)> use);
  // These need the mutex.
  std::vector<Dependency>& frontier_of(c10::Stream stream);
  size_t append(c10::Stream stream, std::unique_ptr<Step> step);

  const c10::Stream origin_;
  const bool is_global_;
  const std::thread::id thread_ = std::this_thread::get_id();
  uint64_t route_ = 0;
  Recording recording_;
  std::map<size_t, std::vector<c10::Storage>> in_use_;  // By node.
  std::optional<std::string> invalidation_;
  UndoLog undo_;
};

bool is_any_capturing();
// Null unless the stream is being captured. That costs one load while no stream is.
std::shared_ptr<Capture> capture_of(c10::Stream stream);
// The same for the device's current stream.
std::shared_ptr<Capture> current_capture(DeviceIndex device);

// For a call that makes the program wait for the stream.
void refuse_waiting_in_capture(c10::Stream stream, std::string_view what);

// As the driver's copy on a stream, but one that can be captured.
void enqueue_copy(c10::Stream stream, void* destination, const void* source, size_t bytes,
                  driver::CopyKind kind);

}  // namespace npu
