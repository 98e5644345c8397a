#include "core/runtime/stream_capture.h"

#include <set>

namespace npu {
namespace {

struct CapturedStream {
  std::shared_ptr<StreamCapture> capture;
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

bool is_any_capturing() {
  return capture_count.load(std::memory_order_acquire) > 0 && !in_bad_fork();
}

std::shared_ptr<StreamCapture> StreamCapture::of(c10::Stream stream) {
  if (!is_any_capturing()) return nullptr;
  const std::lock_guard lock(captures_mutex);
  const auto found = captured_streams.find(stream);
  return found == captured_streams.end() ? nullptr : found->second.capture;
}

std::mutex& StreamCapture::mutex() {
  return captures_mutex;
}

void StreamCapture::take_origin() {
  if (!captured_streams.try_emplace(origin_, CapturedStream{shared_from_this(), {}}).second) {
    raise(graph_error(Code::kUnavailable, "The current stream is already being captured. ",
                      "Captures cannot be nested."));
  }
  ++capture_count;
}

void StreamCapture::free_streams() {
  const std::lock_guard lock(captures_mutex);
  std::erase_if(captured_streams,
                [&](const auto& each) { return each.second.capture.get() == this; });
  --capture_count;
}

bool StreamCapture::has_stream(c10::Stream stream) const {
  const std::lock_guard lock(captures_mutex);
  const auto found = captured_streams.find(stream);
  return found != captured_streams.end() && found->second.capture.get() == this;
}

std::vector<Dependency>& StreamCapture::frontier_of(c10::Stream stream) {
  const auto found = captured_streams.find(stream);
  if (found == captured_streams.end() || found->second.capture.get() != this) {
    raise(graph_error(Code::kUnavailable,
                      "Another thread ended the capture while this one was adding to it."));
  }
  return found->second.frontier;
}

void StreamCapture::refuse(std::string_view what, std::string_view advice) {
  const std::string text = concat(what, " is not possible while a graph is being captured. ",
                                  advice.empty() ? "Do it before or after the capture." : advice);
  invalidate(text);
  raise(graph_error(Code::kUnavailable, text));
}

void StreamCapture::invalidate(std::string reason) {
  const std::lock_guard lock(captures_mutex);
  if (!invalidation_) invalidation_ = std::move(reason);
}

std::shared_ptr<const CaptureMark> StreamCapture::mark(c10::Stream stream) {
  if (!is_any_capturing()) return nullptr;
  const std::lock_guard lock(captures_mutex);
  const auto found = captured_streams.find(stream);
  if (found == captured_streams.end()) return nullptr;
  return std::make_shared<CaptureMark>(CaptureMark{found->second.capture, found->second.frontier});
}

void StreamCapture::wait(const CaptureMark& mark, c10::Stream stream) {
  const std::shared_ptr<StreamCapture> capture = mark.capture.lock();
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

void StreamCapture::leave(c10::Stream stream) {
  if (!is_any_capturing()) return;
  const std::lock_guard lock(captures_mutex);
  const auto found = captured_streams.find(stream);
  if (found == captured_streams.end() || found->second.capture->origin_ == stream) return;
  captured_streams.erase(found);
}

bool StreamCapture::will_restore(const Extent& extent) {
  if (!is_any_capturing()) return false;
  std::set<std::shared_ptr<StreamCapture>> captures;
  {
    const std::lock_guard lock(captures_mutex);
    for (const auto& [stream, captured] : captured_streams) captures.insert(captured.capture);
  }
  return std::ranges::any_of(captures, [&](const auto& each) { return each->has_saved(extent); });
}

std::shared_ptr<StreamCapture> StreamCapture::barring_synchronization(DeviceIndex device) {
  if (!is_any_capturing()) return nullptr;
  if (auto capture = of(current_stream(device))) return capture;
  const std::lock_guard lock(captures_mutex);
  for (const auto& [stream, captured] : captured_streams) {
    const StreamCapture& capture = *captured.capture;
    const bool applies = capture.is_global_ || capture.thread_ == std::this_thread::get_id();
    if (applies && stream.device_index() == device) return captured.capture;
  }
  return nullptr;
}

void refuse_waiting_in_capture(c10::Stream stream, std::string_view what) {
  if (const auto capture = StreamCapture::of(stream)) capture->refuse(what);
}

void check_races(const sanitizer::Operation& operation,
                 std::span<const sanitizer::Operand> operands) {
  const auto capture = StreamCapture::of(*operation.stream);
  capture ? capture->will_check(operands) : sanitizer::check(operation, operands);
}

void enqueue_copy(c10::Stream stream, void* destination, const void* source, size_t bytes,
                  driver::CopyKind kind) {
  const auto capture = StreamCapture::of(stream);
  if (capture) return capture->add_copy(stream, destination, source, bytes, kind);
  driver_stream(stream).copy(destination, source, bytes, kind);
}

}  // namespace npu
