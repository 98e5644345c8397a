#include "core/graph/graph.h"

#include <c10/util/ScopeExit.h>

#include <fstream>

#include "core/runtime/errors.h"

namespace npu {
namespace {

// Not a mutex, since a signal handler may call in while a replay waits.
auto occupy(std::atomic<bool>& is_busy) {
  check_not_forked();
  if (is_busy.exchange(true)) {
    raise(graph_error(Code::kUnavailable, "The graph is in use by another call. Let one thread ",
                      "at a time replay or reset it."));
  }
  return c10::make_scope_exit([&is_busy] { is_busy = false; });
}

}  // namespace

Graph::~Graph() {
  try {
    if (!in_bad_fork()) reset();
  } catch (const std::exception& error) {
    TORCH_WARN("A graph's memory stays reserved, since its replay may not have ended: ",
               error.what());
  }
  // What could not be reset is left behind on purpose.
  if (pool_) new std::tuple(std::move(pool_), std::move(capture_), std::move(executor_));
}

void Graph::capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode mode) {
  const auto busy = occupy(is_busy_);
  if (capture_ || executor_) {
    raise(graph_error(Code::kUnavailable, "This graph already holds a capture. Call reset() ",
                      "first, or create another graph."));
  }
  initialize();
  const c10::Stream stream = current_stream(-1);
  if (stream == default_stream(-1)) {
    raise(graph_error(Code::kParam, "Graphs must be captured on a non-default stream, though ",
                      "they can be replayed on any. Use torch.npu.graph(), which takes one."));
  }
  driver_stream(stream);
  check_fault(stream.device_index());
  std::shared_ptr<MemoryPool> memory = MemoryPool::for_graph(pool);
  const bool is_global =
      mode == at::GraphCaptureMode::Default || mode == at::GraphCaptureMode::Global;
  capture_ = Capture::begin(stream, memory, is_global);
  pool_ = std::move(memory);
}

void Graph::capture_end() {
  const auto busy = occupy(is_busy_);
  if (!capture_) {
    raise(graph_error(Code::kUnavailable, "capture_end() needs a capture_begin() before it."));
  }
  const c10::Stream origin = capture_->origin();
  if (current_stream(origin.device_index()) != origin) {
    capture_->invalidate("A capture must end on the stream on which it began.");
  }
  std::shared_ptr<MemoryPool> memory = std::move(pool_);
  Recording recording = with_torch_errors([&] { return std::exchange(capture_, nullptr)->end(); });
  const bool is_empty = recording.nodes.size() == 1;
  executor_ = std::make_unique<GraphExecutor>(std::move(recording), origin.device_index());
  pool_ = std::move(memory);
  if (is_empty) {
    TORCH_WARN("The graph is empty. Its work may have gone to another stream or device than the ",
               "one that was captured.");
  }
}

void Graph::replay() {
  const auto busy = occupy(is_busy_);
  GraphExecutor& ready = executor("replay");
  if (const auto capture = current_capture(ready.device())) {
    capture->refuse("Replaying a graph", "Capture its work itself.");
  }
  ready.replay();
}

void Graph::reset() {
  const auto busy = occupy(is_busy_);
  if (const auto capture = std::exchange(capture_, nullptr)) {
    capture->invalidate("It was given up.");
    try {
      capture->end();
    } catch (const std::exception&) {
      // What has just been asked for.
    }
  }
  if (executor_) executor_->drain();
  executor_.reset();
  pool_.reset();
}

c10::MempoolId_t Graph::pool() const {
  executor("pool");
  return pool_->options().id;
}

void Graph::debug_dump(const std::string& path) {
  const auto busy = occupy(is_busy_);
  const GraphExecutor& ready = executor("debug_dump");
  std::ofstream file(path);
  ready.describe(file);
  if (!file.flush()) raise(system_error(concat("write the graph to '", path, "'")));
}

GraphExecutor& Graph::executor(const char* call) const {
  if (executor_) return *executor_;
  raise(graph_error(Code::kUnavailable, call, "() needs a successful capture before it, and ",
                    capture_ ? "this graph's has not ended." : "this graph has none."));
}

void register_graph() {
  at::GraphImplRegistry()->Register(c10::DeviceTypeName(kNpu, /*lower_case=*/false),
                                    [](at::GraphImplArgs) { return std::make_unique<Graph>(); });
}

}  // namespace npu
