#include "core/graph/capture.h"

#include "core/memory/allocator.h"
#include "core/runtime/errors.h"

namespace npu {

CaptureRules& capture_rules() {
  static constinit CaptureRules rules;
  return rules;
}

std::shared_ptr<Capture> capture_of(c10::Stream stream) {
  return std::static_pointer_cast<Capture>(StreamCapture::of(stream));
}

std::shared_ptr<Capture> current_capture(DeviceIndex device) {
  return is_any_capturing() ? capture_of(current_stream(device)) : nullptr;
}

std::shared_ptr<Capture> Capture::begin(c10::Stream origin, std::shared_ptr<MemoryPool> pool,
                                        bool is_global) {
  const std::shared_ptr<Capture> capture(new Capture(origin, is_global));
  {
    const std::lock_guard lock(mutex());
    capture->take_origin();
    capture->append(origin, make_step("start", [](const GraphRng&) {}));
  }
  const c10::MempoolId_t pool_id = pool->options().id;
  capture->route_ = allocator().begin_routing(
      origin.device_index(), std::move(pool),
      [self = capture.get()](c10::Stream stream) { return self->has_stream(stream); });
  capture->recording_.memory.begin_own(pool_id, capture->route_);
  return capture;
}

Recording Capture::end() {
  recording_.memory.end_own(allocator().end_routing(route_));
  free_streams();
  undo_.restore();
  if (invalidation_) {
    raise(graph_error(Code::kUnavailable, "The capture was invalidated by an earlier error, so ",
                      "there is no graph: ", *invalidation_));
  }
  recording_.nodes.back().step->seal();
  return std::move(recording_);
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
  const std::lock_guard lock(mutex());
  append(stream, std::move(step));
}

std::shared_ptr<const CaptureMark> Capture::add_detached(c10::Stream stream,
                                                         std::unique_ptr<Step> step,
                                                         std::vector<c10::Storage> in_use) {
  const std::lock_guard lock(mutex());
  const size_t index = append(stream, std::move(step));
  recording_.nodes[index].is_detached = true;
  in_use_[index] = std::move(in_use);
  return std::make_shared<CaptureMark>(
      CaptureMark{weak_from_this(), {{index, stream.id(), /*is_detached=*/true}}});
}

void Capture::extend(c10::Stream stream, const std::type_info& kind,
                     c10::function_ref<std::unique_ptr<Step>()> make,
                     c10::function_ref<void(Step&)> use) {
  const std::lock_guard lock(mutex());
  const std::vector<Dependency>& frontier = frontier_of(stream);
  const GraphNode& latest = recording_.nodes.back();
  const Step& step = *latest.step;
  const bool follows_latest = frontier.size() == 1 && latest.stream == stream.id() &&
                              frontier.front().node == recording_.nodes.size() - 1;
  if (!follows_latest || typeid(step) != kind) append(stream, make());
  use(*recording_.nodes.back().step);
}

void Capture::keep_pinned(c10::Storage storage) {
  const std::lock_guard lock(mutex());
  recording_.pinned.push_back(std::move(storage));
}

void Capture::will_use(const at::Tensor& tensor, const Extent& extent, Access access) {
  const auto allocation = allocator().identify(extent.base);
  if (allocation && recording_.memory.is_own(*allocation)) return;
  const std::lock_guard lock(mutex());
  frontier_of(origin_);  // Throws if the capture has ended.
  recording_.memory.note(tensor, extent, access, allocation);
}

void Capture::will_check(std::span<const sanitizer::Operand> operands) {
  const std::lock_guard lock(mutex());
  recording_.memory.note(operands);
}

void Capture::skip_sanitizer() {
  const std::lock_guard lock(mutex());
  recording_.memory.skip_sanitizer();
}

void Capture::will_write(const at::Tensor& tensor) {
  if (!capture_rules().runs_work || has_allocated(tensor.storage().data())) return;
  wait_until_idle(current_stream(origin_.device_index()));
  undo_.save(tensor);
}

bool Capture::has_allocated(const void* data) const {
  const auto allocation = allocator().identify(data);
  return allocation && recording_.memory.is_own(*allocation);
}

RandomPosition& Capture::placeholder_for(c10::GeneratorImpl& generator, uint64_t seed) {
  const std::lock_guard lock(mutex());
  return recording_.rng.placeholder_for(generator, seed);
}

void Capture::add_copy(c10::Stream stream, void* destination, const void* source, size_t bytes,
                       driver::CopyKind kind) {
  const DeviceIndex device = stream.device_index();
  add(stream, make_step(concat("copy of ", bytes, " bytes"), [=](const GraphRng&) {
        driver_stream(current_stream(device)).copy(destination, source, bytes, kind);
      }));
  if (!capture_rules().runs_work || kind == driver::CopyKind::kDeviceToHost) return;
  wait_until_idle(stream);
  open_device(device).copy(destination, source, bytes, kind);
}

}  // namespace npu
