// A capture in progress. Whoever would enqueue work on a captured stream adds a step here instead.
// The driver's streams know nothing of it, so the allocator and the watchdog may go on asking them.
#pragma once

#include <c10/util/FunctionRef.h>

#include "core/graph/graph_steps.h"
#include "core/graph/undo_log.h"
#include "core/memory/memory_pool.h"
#include "core/runtime/stream_capture.h"

namespace npu {

// What a set of operators needs of captures. It is set when they are registered.
struct CaptureRules {
  // Whether kernels must run to learn their outputs. What they write is restored at the end.
  bool runs_work = false;
  // Where other libraries enqueue, if what they enqueue can be captured.
  void* (*native_handle)(c10::Stream stream) = nullptr;
};

CaptureRules& capture_rules();

class Capture final : public StreamCapture {
 public:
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
  void skip_sanitizer();

  // Call before work that runs during the capture writes to a tensor.
  void will_write(const at::Tensor& tensor);
  RandomPosition& placeholder_for(c10::GeneratorImpl& generator, uint64_t seed);

  void will_use(const at::Tensor& tensor, const Extent& extent, Access access) override;
  void will_check(std::span<const sanitizer::Operand> operands) override;
  bool has_allocated(const void* data) const override;
  void add_copy(c10::Stream stream, void* destination, const void* source, size_t bytes,
                driver::CopyKind kind) override;

 private:
  Capture(c10::Stream origin, bool is_global) : StreamCapture(origin, is_global) {}

  bool has_saved(const Extent& extent) override { return undo_.covers(extent); }
  void extend(c10::Stream stream, const std::type_info& kind,
              c10::function_ref<std::unique_ptr<Step>()> make, c10::function_ref<void(Step&)> use);
  size_t append(c10::Stream stream, std::unique_ptr<Step> step);  // Needs the mutex.

  uint64_t route_ = 0;
  Recording recording_;
  UndoLog undo_;
};

// As StreamCapture::of.
std::shared_ptr<Capture> capture_of(c10::Stream stream);
// The same for the device's current stream.
std::shared_ptr<Capture> current_capture(DeviceIndex device);

}  // namespace npu
