#include "distributed/backend/operation_step.h"

#include "core/graph/capture.h"
#include "core/runtime/errors.h"
#include "distributed/backend/input_checks.h"
#include "ops/common/stream_copy.h"

namespace npu::hccl {
namespace {

class OperationStep final : public Step {
 public:
  OperationStep(std::weak_ptr<GroupHandle> group, std::span<const Request> requests,
                const Submitter::SubmitOptions& options)
      : group_(std::move(group)), requests_(requests.begin(), requests.end()), options_(options) {
    for (Request& request : requests_)
      request.for_each_tensor([](at::Tensor& tensor) { tensor = borrow(tensor); });
  }

  std::string name() const override {
    const auto first = name_of(requests_.front().operation.kind);
    return requests_.size() == 1 ? concat(first)
                                 : concat(first, " and ", requests_.size() - 1, " more");
  }

  void launch(const GraphRng&) override {
    work_.reset();
    const std::shared_ptr<GroupHandle> group = group_.lock();
    if (!group) {
      raise(dist_error(Code::kUnavailable, "The group of a captured ", name(),
                       " has been destroyed. Create a new one, and capture again."));
    }
    std::vector<Request> requests = requests_;  // A submission uses them up.
    work_ = group->ready()->submit(requests, options_);
  }

  void join() override {
    if (work_) work_->synchronize();
  }

 private:
  const std::weak_ptr<GroupHandle> group_;
  std::vector<Request> requests_;
  const Submitter::SubmitOptions options_;
  c10::intrusive_ptr<Work> work_;  // Of the latest replay.
};

// Kernels that run during a capture may take what was "received" for indices. Zero is a valid one.
void clear_received(Capture& capture, const Request& request) {
  if (request.operation.kind == driver::Kind::kBroadcast) return;
  for (const at::Tensor& output : request.outputs) {
    const auto is_in_place = [&](const at::Tensor& input) { return input.is_alias_of(output); };
    if (output.numel() == 0 || std::ranges::any_of(request.inputs, is_in_place)) continue;
    capture.will_write(output);
    const auto staged = std::ranges::find_if(
        request.staged_outputs, [&](const Staging& each) { return each.tensor.is_same(output); });
    const at::Tensor& buffer = staged == request.staged_outputs.end() ? output : staged->buffer;
    const c10::Stream stream = current_stream(request.device);
    wait_until_idle(stream);
    const std::vector<std::byte> zeros(buffer.nbytes());
    open_device(request.device)
        .copy(buffer.mutable_data_ptr(), zeros.data(), zeros.size(),
              driver::CopyKind::kHostToDevice);
    if (buffer.is_same(output)) continue;
    ops::copy_on_stream(stream, output, buffer);
    wait_until_idle(stream);  // Before the capture's end restores the output.
  }
}

}  // namespace

c10::intrusive_ptr<Work> submit_or_capture(const std::shared_ptr<GroupHandle>& group,
                                           std::span<Request> requests,
                                           const Submitter::SubmitOptions& options) {
  const std::shared_ptr<Submitter> submitter = group->ready();
  const auto capture = requests.empty() ? nullptr : current_capture(requests.front().device);
  if (!capture) return submitter->submit(requests, options);

  Work::Unit unit;
  std::vector<c10::Storage> in_use;
  submitter->check_only(requests, options);
  for (Request& request : requests) {
    if (request.operation.kind == driver::Kind::kBarrier) {
      capture->refuse("A barrier, which makes the program wait,");
    }
    if (sanitizer::checks_this_thread()) {
      check_races(request, current_stream(request.device), current_call_stack(), options.async);
    }
    if (capture_rules().runs_work) clear_received(*capture, request);
    unit.outputs.insert(unit.outputs.end(), request.outputs.begin(), request.outputs.end());
    request.for_each_tensor([&](const at::Tensor& tensor) { in_use.push_back(tensor.storage()); });
  }
  const c10::Stream stream = current_stream(requests.front().device);
  auto step = std::make_unique<OperationStep>(group, requests, options);
  if (!options.async) {
    if (submitter->settings().memory_reuse == MemoryReuse::kRecordStream) {
      for (const c10::Storage& each : in_use) allocator().recordStream(each.data_ptr(), stream);
    }
    capture->add(stream, std::move(step));
    return nullptr;
  }
  unit.ends.emplace_back(stream).set_capture_mark(
      capture->add_detached(stream, std::move(step), std::move(in_use)));
  return c10::make_intrusive<Work>(submitter, std::move(unit));
}

}  // namespace npu::hccl
