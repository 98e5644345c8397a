#include "core/graph/graph_executor.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <iomanip>

#include "core/runtime/runtime_options.h"
#include "core/runtime/wait.h"

namespace npu {

GraphExecutor::GraphExecutor(Recording recording, DeviceIndex device)
    : device_(device),
      recording_(std::move(recording)),
      places_(recording_.nodes.size()),
      ended_(current_stream(device)) {
  const std::vector<GraphNode>& nodes = recording_.nodes;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const GraphNode& node = nodes[i];
    if (node.stream != nodes.front().stream) {
      places_[i].side = &sides_.try_emplace(node.stream, device).first->second;
    }
    if (node.is_detached) detached_.push_back(node.step.get());
    for (const Dependency& dependency : node.after) {
      if (dependency.is_detached || dependency.stream == node.stream) continue;
      places_[dependency.node].reached.emplace(current_stream(device));
    }
  }
}

void GraphExecutor::replay() {
  const c10::DeviceGuard on_device(c10::Device(kNpu, device_));
  // The capture lies below modes, transforms and autograd, and so does its replay.
  const c10::impl::ForceDispatchKeyGuard plain_dispatch(
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset);
  const c10::Stream caller = current_stream(device_);
  check_fault(device_);
  recording_.memory.prepare_replay();
  ended_.block(caller);  // Replays share their memory.
  recording_.memory.check_races(caller);
  const sanitizer::Unchecked as_a_whole;
  recording_.rng.advance();
  try {
    launch_steps(caller);
  } catch (...) {
    try {
      rejoin(caller);
    } catch (...) {
      // The first error is the one to report.
    }
    throw;
  }
  rejoin(caller);
  if (runtime_options().launch_blocking) synchronize(caller);
}

void GraphExecutor::launch_steps(c10::Stream caller) {
  const auto restore = c10::make_scope_exit([&] { exchange_stream(caller); });
  c10::Stream stream = caller;
  for (size_t i = 0; i < places_.size(); ++i) {
    const GraphNode& node = recording_.nodes[i];
    StepStream& place = places_[i];
    const c10::Stream wanted = place.side ? place.side->get() : caller;
    if (wanted != stream) exchange_stream(stream = wanted);
    for (const Dependency& dependency : node.after) {
      if (dependency.is_detached) {
        recording_.nodes[dependency.node].step->join();
      } else if (dependency.stream != node.stream) {
        places_[dependency.node].reached->block(stream);
      }
    }
    node.step->launch(recording_.rng);
    if (place.reached) place.reached->record(stream);
  }
}

void GraphExecutor::rejoin(c10::Stream caller) {
  for (const auto& [id, side] : sides_) Event(side.get()).block(caller);
  std::exception_ptr failure;
  for (Step* step : detached_) {
    try {
      step->join();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  ended_.record(caller);
  if (failure) std::rethrow_exception(failure);
}

void GraphExecutor::drain() const {
  if (!ended_.query()) poll_until([&] { return ended_.query(); });
}

void GraphExecutor::describe(std::ostream& out) const {
  out << "digraph npu {\n";
  for (size_t i = 0; i < recording_.nodes.size(); ++i) {
    const GraphNode& node = recording_.nodes[i];
    const std::string label = concat(node.step->name(), " (stream ", node.stream, ")");
    out << "  " << i << " [label=" << std::quoted(label) << "];\n";
    for (const Dependency& dependency : node.after) {
      out << "  " << dependency.node << " -> " << i
          << (dependency.is_detached ? " [style=dashed];\n" : ";\n");
    }
  }
  out << "}\n";
}

}  // namespace npu
