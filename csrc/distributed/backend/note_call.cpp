#include "distributed/backend/note_call.h"

#include "core/runtime/wait.h"

namespace npu::hccl {
namespace {

// A list counts as its tensors stacked, or laid flat if they differ.
std::optional<OpRecord::Sizes> sizes_of(const std::vector<at::Tensor>& tensors) {
  if (tensors.empty()) return std::nullopt;
  OpRecord::Sizes sizes(tensors.front().sizes().begin(), tensors.front().sizes().end());
  if (tensors.size() == 1) return sizes;
  int64_t total = 0;
  for (const at::Tensor& tensor : tensors) total += tensor.numel();
  sizes.insert(sizes.begin(), std::ssize(tensors));
  return c10::multiply_integers(sizes) == total ? sizes : OpRecord::Sizes{total};
}

std::vector<int64_t> counts_of(const std::vector<driver::Span>& spans) {
  std::vector<int64_t> counts;
  for (const driver::Span& span : spans) counts.push_back(static_cast<int64_t>(span.count));
  return counts;
}

// What the foreground does between two calls of a checkpoint is no work of its training.
void discount_checkpoint(driver::Timeout now, bool is_checkpoint) {
  static std::atomic<driver::Timeout> worked_at_first{};  // Zero outside a checkpoint.
  if (!is_checkpoint) return worked_at_first.store({}, std::memory_order_relaxed);
  const driver::Timeout worked = now - blocked_time(), first = worked_at_first;
  first == driver::Timeout() ? worked_at_first.store(worked) : add_blocked_time(worked - first);
}

}  // namespace

void note_call(OpRecord& record, const Request& request) {
  const driver::Operation& operation = request.operation;
  record.reduction = operation.reduction;
  record.dtype = operation.dtype;
  record.tag = operation.tag;
  if (const auto even = even_count(operation)) {
    record.count = static_cast<int64_t>(*even);
  } else {
    record.count = -1;
    record.sends = counts_of(operation.inputs);
    record.expects = counts_of(operation.outputs);
  }
  // A broadcast has the one tensor for both, on every rank.
  const auto& inputs = record.kind == driver::Kind::kBroadcast ? request.outputs : request.inputs;
  for (const at::Tensor& input : inputs) record.input_bytes += static_cast<int64_t>(input.nbytes());
  record.input_sizes = sizes_of(inputs);
  record.output_sizes = sizes_of(request.outputs);
  if (is_p2p(record.kind))
    record.input_sizes = record.output_sizes =
        record.input_sizes ? record.input_sizes : record.output_sizes;
  if (record.kind != driver::Kind::kBarrier)
    record.scalar_type = (inputs.empty() ? request.outputs : inputs).front().scalar_type();
  record.site = request.site;
  record.created_at = driver::steady_now();
  if (!is_background(record.caller))
    discount_checkpoint(record.created_at, record.site.is_checkpoint);
  record.worked_time = record.created_at - blocked_time();
}

}  // namespace npu::hccl
