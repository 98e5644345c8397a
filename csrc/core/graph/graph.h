// The graph behind torch.npu.NPUGraph and torch.accelerator.Graph.
#pragma once

#include <ATen/core/GraphImplInterface.h>

#include "core/graph/capture.h"
#include "core/graph/graph_executor.h"

namespace npu {

// Any thread may call it, but a call that overlaps another is refused.
class Graph final : public at::GraphImplInterface {
 public:
  Graph() = default;
  Graph(const Graph&) = delete;
  ~Graph() override;

  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode mode) override;
  void capture_end() override;
  // A graph is ready when its capture ends, so this only checks that.
  void instantiate() override { executor("instantiate"); }
  void replay() override;
  // Also gives up a capture in progress. It waits for a replay that is still using the memory.
  void reset() override;
  c10::MempoolId_t pool() const override;
  // A graph can always be dumped.
  void enable_debug_mode() override {}
  void debug_dump(const std::string& path) override;

 private:
  GraphExecutor& executor(const char* call) const;

  std::atomic<bool> is_busy_{false};
  std::shared_ptr<MemoryPool> pool_;
  std::shared_ptr<Capture> capture_;
  std::unique_ptr<GraphExecutor> executor_;
};

// Once, after set_driver().
void register_graph();

}  // namespace npu
