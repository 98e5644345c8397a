// What a graph is made of: steps, each on a stream and after some earlier ones.
#pragma once

#include <ATen/core/Tensor.h>

#include "core/graph/graph_memory.h"
#include "core/graph/graph_rng.h"
#include "core/runtime/stream_capture.h"

namespace npu {

// Steps know addresses and own no device memory, so a graph's pool can reuse what a program frees.
class Step {
 public:
  virtual ~Step() = default;

  virtual std::string name() const = 0;
  // Once, when the capture has gone on to the next step or has ended.
  virtual void seal() {}
  // At each replay, on the current stream.
  virtual void launch(const GraphRng& rng) = 0;
  // For a detached step, whose work goes on beside its stream: the current stream waits for it.
  virtual void join() {}
};

// `launch` is called as Step::launch is.
std::unique_ptr<Step> make_step(std::string name, std::function<void(const GraphRng&)> launch);

// The same device memory, as a tensor that does not keep it allocated. It is for a step of the
// current stream's capture, whose replays then check that the memory is still there.
at::Tensor borrow(const at::Tensor& tensor);

struct GraphNode {
  std::unique_ptr<Step> step;
  c10::StreamId stream;
  std::vector<Dependency> after;
  bool is_detached = false;
};

// The result of a capture. The first node does nothing, and is on the stream that began it.
struct Recording {
  std::vector<GraphNode> nodes;
  GraphRng rng;
  GraphMemory memory;
  std::vector<c10::Storage> pinned;  // That copies read or write.
};

}  // namespace npu
