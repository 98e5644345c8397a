#include "core/capture.h"

#include "core/allocator.h"
#include "core/errors.h"

namespace npu {
namespace {

struct CapturedStream {
  std::shared_ptr<Capture> capture;
  std::vector<Dependency> frontier;  // What its next step must follow.
};

std::mutex captures_mutex;
auto& captured_streams = *new std::unordered_map<c10::Stream, CapturedStream>;
std::atomic<int> capture_count{0};

// Of one stream's steps, the latest implies the others.
void merge(std::vector<Dependency>& frontier, const Dependency& added) {
  const auto known = std::ranges::find_if(frontier, [&](const Dependency& each) {
    return each.is_detached == added.is_detached &&
           (added.is_detached ? each.node == added.node : each.stream == added.stream);
  });
  if (known == frontier.end()) {
    frontier.push_back(added);
  } else {
    known->node = std::max(known->node, added.node);
  }
}

}  // namespace

CaptureRules& capture_rules() {
  static constinit CaptureRules rules;
  return rules;
}

bool is_any_capturing() {
  return capture_count.load(std::memory_order_acquire) > 0 && !in_bad_fork();
}

std::shared_ptr<Capture> capture_of(c10::Stream stream) {
  if (!is_any_capturing()) return nullptr;
  const std::lock_guard lock(captures_mutex);
  const auto found = captured_streams.find(stream);
  return found == captured_streams.end() ? nullptr : found->second.capture;
}

std::shared_ptr<Capture> current_capture(DeviceIndex device) {
  return is_any_capturing() ? capture_of(current_stream(device)) : nullptr;
}

std::shared_ptr<Capture> Capture::begin(c10::Stream origin, std::shared_ptr<MemoryPool> pool,
                                        bool is_global) {
  const std::shared_ptr<Capture> capture(new Capture(origin, is_global));
  {
    const std::lock_guard lock(captures_mutex);
    if (!captured_streams.try_emplace(origin, CapturedStream{capture, {}}).second) {
      raise(graph_error(Code::kUnavailable, "The current stream is already being captured. ",
                        "Captures cannot be nested."));
    }
    capture->append(origin, make_step("start", [](const GraphDraws&) {}));
    ++capture_count;
  }
  const c10::MempoolId_t pool_id = pool->options().id;
  capture->route_ = allocator().begin_routing(
      origin.device_index(), std::move(pool), [self = capture.get()](c10::Stream stream) {
        const std::lock_guard lock(captures_mutex);
        const auto found = captured_streams.find(stream);
        return found != captured_streams.end() && found->second.capture.get() == self;
      });
  capture->recording_.memory.begin_own(pool_id, capture->route_);
  return capture;
}

Recording Capture::end() {
  recording_.memory.end_own(allocator().end_routing(route_));
  {
    const std::lock_guard lock(captures_mutex);
    std::erase_if(captured_streams,
                  [&](const auto& each) { return each.second.capture.get() == this; });
    --capture_count;
  }
  undo_.restore();
  if (invalidation_) {
    raise(graph_error(Code::kUnavailable, "The capture was invalidated by an earlier error, so ",
                      "there is no graph: ", *invalidation_));
  }
  recording_.nodes.back().step->seal();
  return std::move(recording_);
}

std::vector<Dependency>& Capture::frontier_of(c10::Stream stream) {
  const auto found = captured_streams.find(stream);
  if (found == captured_streams.end() || found->second.capture.get() != this) {
    raise(graph_error(Code::kUnavailable,
                      "Another thread ended the capture while this one was adding to it."));
  }
  return found->second.frontier;
}

size_t Capture::append(c10::Stream stream, std::unique_ptr<Step> step) {
  std::vector<Dependency>& frontier = frontier_of(stream);
  std::vector<GraphNode>& nodes = recording_.nodes;
  try {
    if (!nodes.empty()) nodes.back().step->seal();
  } catch (const Error& error) {
    invalidation_ = invalidation_.value_or(error.message());
    throw;
  }
  const size_t index = nodes.size();
  nodes.push_back({std::move(step), stream.id(), std::exchange(frontier, {{index, stream.id()}})});
  return index;
}

void Capture::add(c10::Stream stream, std::unique_ptr<Step> step) {
  const std::lock_guard lock(captures_mutex);
  append(stream, std::move(step));
}

std::shared_ptr<const CaptureMark> Capture::add_detached(c10::Stream stream,
                                                         std::unique_ptr<Step> step,
                                                         std::vector<c10::Storage> in_use) {
  const std::lock_guard lock(captures_mutex);
  const size_t index = append(stream, std::move(step));
  recording_.nodes[index].is_detached = true;
  in_use_[index] = std::move(in_use);
  return std::make_shared<CaptureMark>(
      CaptureMark{weak_from_this(), {{index, stream.id(), /*is_detached=*/true}}});
}

void Capture::extend(c10::Stream stream, const std::type_info& kind,
                     c10::function_ref<std::unique_ptr<Step>()> make,
                     c10::function_ref<void(Step&)> use) {
  const std::lock_guard lock(captures_mutex);
  const std::vector<Dependency>& frontier = frontier_of(stream);
  const GraphNode& latest = recording_.nodes.back();
  const Step& step = *latest.step;
  const bool follows_latest = frontier.size() == 1 && latest.stream == stream.id() &&
                              frontier.front().node == recording_.nodes.size() - 1;
  if (!follows_latest || typeid(step) != kind) append(stream, make());
  use(*recording_.nodes.back().step);
}

void Capture::keep_pinned(c10::Storage storage) {
  const std::lock_guard lock(captures_mutex);
  recording_.pinned.push_back(std::move(storage));
}

void Capture::will_use(const at::Tensor& tensor, const Extent& extent, Access access) {
  const auto allocation = allocator().identify(extent.base);
  if (allocation && recording_.memory.is_own(*allocation)) return;
  const std::lock_guard lock(captures_mutex);
  frontier_of(origin_);  // Throws if the capture has ended.
  recording_.memory.note(tensor, extent, access, allocation);
}

void Capture::will_write(const at::Tensor& tensor) {
  if (!capture_rules().runs_work || has_allocated(tensor.storage().data())) return;
  synchronize(current_stream(origin_.device_index()));
  undo_.save(tensor);
}

bool Capture::has_allocated(const void* data) const {
  const auto allocation = allocator().identify(data);
  return allocation && recording_.memory.is_own(*allocation);
}

RandomPosition& Capture::stand_in_for(c10::GeneratorImpl& generator, uint64_t seed) {
  const std::lock_guard lock(captures_mutex);
  return recording_.draws.stand_in_for(generator, seed);
}

void Capture::refuse(std::string_view what, std::string_view advice) {
  const std::string text = concat(what, " is not possible while a graph is being captured. ",
                                  advice.empty() ? "Do it before or after the capture." : advice);
  invalidate(text);
  raise(graph_error(Code::kUnavailable, text));
}

void Capture::invalidate(std::string reason) {
  const std::lock_guard lock(captures_mutex);
  if (!invalidation_) invalidation_ = std::move(reason);
}

std::shared_ptr<const CaptureMark> Capture::mark(c10::Stream stream) {
  if (!is_any_capturing()) return nullptr;
  const std::lock_guard lock(captures_mutex);
  const auto found = captured_streams.find(stream);
  if (found == captured_streams.end()) return nullptr;
  return std::make_shared<CaptureMark>(CaptureMark{found->second.capture, found->second.frontier});
}

void Capture::wait(const CaptureMark& mark, c10::Stream stream) {
  const std::shared_ptr<Capture> capture = mark.capture.lock();
  if (!capture) return;
  if (stream.device() != capture->origin_.device()) {
    capture->refuse("Making a stream of another device wait", "A graph uses one device.");
  }
  std::vector<std::vector<c10::Storage>> released;  // Outlasts the lock.
  std::unique_lock lock(captures_mutex);
  const auto origin = captured_streams.find(capture->origin_);
  if (origin == captured_streams.end() || origin->second.capture != capture) return;
  auto& [owner, frontier] =
      captured_streams.try_emplace(stream, CapturedStream{capture, {}}).first->second;
  if (owner != capture) {
    lock.unlock();
    capture->refuse("Waiting for an event of another capture",
                    "Order the replays instead, or use an ExternalEvent.");
  }
  for (const Dependency& dependency : mark.after) {
    merge(frontier, dependency);
    if (!dependency.is_detached || dependency.stream != stream.id()) continue;
    released.push_back(std::move(capture->in_use_[dependency.node]));
  }
}

void Capture::leave(c10::Stream stream) {
  if (!is_any_capturing()) return;
  const std::lock_guard lock(captures_mutex);
  const auto found = captured_streams.find(stream);
  if (found == captured_streams.end() || found->second.capture->origin_ == stream) return;
  captured_streams.erase(found);
}

bool Capture::will_restore(const Extent& extent) {
  if (!is_any_capturing()) return false;
  std::set<std::shared_ptr<Capture>> captures;
  {
    const std::lock_guard lock(captures_mutex);
    for (const auto& [stream, captured] : captured_streams) captures.insert(captured.capture);
  }
  return std::ranges::any_of(captures,
                             [&](const auto& each) { return each->undo_.covers(extent); });
}

std::shared_ptr<Capture> Capture::barring_synchronization(DeviceIndex device) {
  if (!is_any_capturing()) return nullptr;
  if (auto capture = current_capture(device)) return capture;
  const std::lock_guard lock(captures_mutex);
  for (const auto& [stream, captured] : captured_streams) {
    const Capture& capture = *captured.capture;
    const bool applies = capture.is_global_ || capture.thread_ == std::this_thread::get_id();
    if (applies && stream.device_index() == device) return captured.capture;
  }
  return nullptr;
}

void refuse_waiting_in_capture(c10::Stream stream, std::string_view what) {
  if (const auto capture = capture_of(stream)) capture->refuse(what);
}

void enqueue_copy(c10::Stream stream, void* destination, const void* source, size_t bytes,
                  driver::CopyKind kind) {
  const auto capture = capture_of(stream);
  if (!capture) return driver_stream(stream).copy(destination, source, bytes, kind);
  const DeviceIndex device = stream.device_index();
  capture->add(stream, make_step(concat("copy of ", bytes, " bytes"), [=](const GraphDraws&) {
                 driver_stream(current_stream(device)).copy(destination, source, bytes, kind);
               }));
  if (!capture_rules().runs_work || kind == driver::CopyKind::kDeviceToHost) return;
  synchronize(stream);
  open_device(device).copy(destination, source, bytes, kind);
}

}  // namespace npu
