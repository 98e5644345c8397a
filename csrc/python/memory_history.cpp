// The allocator's history and snapshots, in the form that PyTorch's memory viewer reads.
#include <torch/csrc/profiler/combined_traceback.h>

#include "core/memory/allocator.h"
#include "python/bindings.h"

namespace npu::python {
namespace {

using namespace py::literals;

// In the order of TraceEntry::Action.
constexpr std::array kActionNames{"alloc",         "free_requested", "free_completed",
                                  "segment_alloc", "segment_free",   "segment_map",
                                  "segment_unmap", "snapshot",       "oom"};

template <bool with_native_frames>
Context capture_stack() {
  if (in_bad_fork() || !Py_IsInitialized()) return nullptr;
  return torch::CapturedTraceback::gather(/*python=*/true, /*script=*/true, with_native_frames);
}

// Gives dictionaries their "frames", all at once because that is much cheaper than one by one.
class FrameWriter {
 public:
  void add(const py::dict& owner, const Context& context) {
    owner["frames"] = py::list();
    if (!context) return;
    const auto [entry, is_new] = indices_.emplace(context.get(), stacks_.size());
    if (is_new) stacks_.push_back(static_cast<torch::CapturedTraceback*>(context.get()));
    owners_.emplace_back(owner, entry->second);
  }

  void finish() const {
    const torch::SymbolizedTracebacks symbols = torch::symbolize(stacks_);
    std::vector<py::dict> frames;
    for (const torch::unwind::Frame& frame : symbols.all_frames) {
      frames.push_back(py::dict("name"_a = text_of(frame.funcname),
                                "filename"_a = text_of(frame.filename), "line"_a = frame.lineno));
    }
    std::vector<py::list> stacks(stacks_.size());
    for (size_t i = 0; i < stacks.size(); ++i) {
      for (uint64_t frame : symbols.tracebacks[i]) stacks[i].append(frames[frame]);
    }
    for (const auto& [owner, index] : owners_) owner["frames"] = stacks[index];
  }

 private:
  static py::object text_of(const std::string& bytes) {
    return py::bytes(bytes).attr("decode")("utf-8", "replace");
  }

  std::vector<torch::CapturedTraceback*> stacks_;
  std::unordered_map<const void*, size_t> indices_;
  std::vector<std::pair<py::dict, size_t>> owners_;
};

py::dict describe(const SegmentInfo& segment, FrameWriter& frames) {
  py::list blocks;
  size_t address = segment.address;
  for (const auto& block : segment.blocks) {
    const char* state = block.allocated ? "active_allocated"
                        : block.active  ? "active_pending_free"
                                        : "inactive";
    const py::dict entry("address"_a = address, "size"_a = block.size,
                         "requested_size"_a = block.requested_size, "state"_a = state);
    frames.add(entry, block.context_when_allocated);
    blocks.append(entry);
    address += block.size;
  }
  py::dict entry;
  entry["device"] = int{segment.device};
  entry["address"] = segment.address;
  entry["total_size"] = segment.total_size;
  entry["allocated_size"] = segment.allocated_size;
  entry["active_size"] = segment.active_size;
  entry["requested_size"] = segment.requested_size;
  entry["stream"] = reinterpret_cast<size_t>(segment.stream);
  entry["segment_type"] = segment.is_large ? "large" : "small";
  entry["segment_pool_id"] = segment.owner_private_pool_id;
  entry["is_expandable"] = segment.is_expandable;
  entry["blocks"] = blocks;
  frames.add(entry, segment.context_when_allocated);
  return entry;
}

py::dict describe(const TraceEntry& event, FrameWriter& frames) {
  py::dict entry;
  entry["action"] = kActionNames[event.action_];
  entry[event.action_ == TraceEntry::OOM ? "device_free" : "addr"] = event.addr_;
  entry["size"] = event.size_;
  entry["stream"] = reinterpret_cast<size_t>(event.stream_);
  entry["time_us"] = event.time_.t_;
  entry["pool_id"] = event.mempool_;
  frames.add(entry, event.context_);
  return entry;
}

py::dict take_snapshot(bool with_traces) {
  const Allocator::Snapshot snapshot = allocator().snapshot(with_traces);
  FrameWriter frames;
  py::list segments, traces;
  for (const SegmentInfo& segment : snapshot.segments) segments.append(describe(segment, frames));
  for (const auto& trace : snapshot.traces) {
    py::list entries;
    for (const TraceEntry& event : trace) entries.append(describe(event, frames));
    traces.append(entries);
  }
  frames.finish();
  return py::dict("segments"_a = segments, "device_traces"_a = traces);
}

py::dict current_settings() {
  const AllocatorConfig& config = allocator_config();
  py::dict settings;
  settings["PYTORCH_NPU_ALLOC_CONF"] = config.text;
  settings["expandable_segments"] = config.expandable_segments;
  settings["max_split_size"] = static_cast<int64_t>(config.max_split_size);
  settings["garbage_collection_threshold"] = config.garbage_collection_threshold;
  return settings;
}

void write_oom_snapshot() {
  if (!Py_IsInitialized()) return;
  const py::gil_scoped_acquire gil;
  try {
    py::module_::import("torch_npu.npu.memory._history").attr("write_oom_snapshot")();
  } catch (py::error_already_set& error) {
    error.discard_as_unraisable("writing the snapshot that OOM_SNAPSHOT_ENABLE asks for");
  }
}

}  // namespace

void bind_memory_history(py::module_& module) {
  allocator().set_oom_reporter({capture_stack<false>, write_oom_snapshot});
  module.def("trace_actions", [] { return kActionNames; });
  module.def("record_history", [](size_t max_entries, int stacks_for, bool with_native_frames,
                                  unsigned skipped, bool clear) {
    allocator().record_history(
        {max_entries, static_cast<RecordContext>(stacks_for),
         with_native_frames ? capture_stack<true> : capture_stack<false>, skipped},
        clear);
  });
  module.def("snapshot", take_snapshot);
  module.def("settings", current_settings);
}

}  // namespace npu::python
