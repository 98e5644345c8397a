#include "distributed/flight.h"

#include "core/wait.h"
#include "distributed/request.h"

namespace npu::hccl {
namespace {

// A list counts as its tensors stacked, or laid flat if they differ.
std::optional<Flight::Sizes> sizes_of(const std::vector<at::Tensor>& tensors) {
  if (tensors.empty()) return std::nullopt;
  Flight::Sizes sizes(tensors.front().sizes().begin(), tensors.front().sizes().end());
  if (tensors.size() == 1) return sizes;
  int64_t total = 0;
  for (const at::Tensor& tensor : tensors) total += tensor.numel();
  sizes.insert(sizes.begin(), std::ssize(tensors));
  return c10::multiply_integers(sizes) == total ? sizes : Flight::Sizes{total};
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

std::string title_of(driver::Kind kind, int rank, int peer) {
  const std::string title = concat("hccl:", name_of(kind));
  if (!is_transfer(kind)) return title;
  return concat(title, " ", rank, kind == driver::Kind::kSend ? "->" : "<-", peer);
}

void Flight::note_call(const Request& request) {
  const driver::Operation& operation = request.operation;
  reduction = operation.reduction;
  dtype = operation.dtype;
  tag = operation.tag;
  if (const auto even = even_count(operation)) {
    count = static_cast<int64_t>(*even);
  } else {
    count = -1;
    sends = counts_of(operation.inputs);
    expects = counts_of(operation.outputs);
  }
  // A broadcast has the one tensor for both, on every rank.
  const auto& inputs = kind == driver::Kind::kBroadcast ? request.outputs : request.inputs;
  for (const at::Tensor& input : inputs) input_bytes += static_cast<int64_t>(input.nbytes());
  input_sizes = sizes_of(inputs);
  output_sizes = sizes_of(request.outputs);
  if (is_transfer(kind)) input_sizes = output_sizes = input_sizes ? input_sizes : output_sizes;
  if (kind != driver::Kind::kBarrier)
    scalar_type = (inputs.empty() ? request.outputs : inputs).front().scalar_type();
  site = request.site;
  created_at = driver::steady_now();
  if (!is_background(caller)) discount_checkpoint(created_at, site.is_checkpoint);
  worked_time = created_at - blocked_time();
}

void Flight::note_wait(Caller waiter) {
  if (!is_awaited || !is_background(waiter)) caller = waiter;
  is_awaited = true;
}

bool Flight::listens() const {
  using enum driver::Kind;
  const bool receives =
      (kind == kRecv || kind == kBroadcast || kind == kScatter) && peer != group->rank;
  return receives && !site.is_checkpoint && is_background(caller);
}

watchdog::Call Flight::as_call() const {
  const auto age = driver::steady_now() - created_at;
  return {.op = name_of(kind),
          .sequence = sequence,
          .count = count,
          .dtype = dtype.name,
          .reduction = reduction == driver::Reduction::kNone ? "" : name_of(reduction),
          .root = peer < 0 || is_transfer(kind) ? -1 : group->global_ranks[peer],
          .tag = tag,
          .site = site.text(),
          .label = site.label == nullptr ? "" : *site.label,
          .age = std::chrono::duration<double>(age).count(),
          .sends = sends,
          .expects = expects,
          .waited = std::chrono::duration<double>(waited.load()).count()};
}

}  // namespace npu::hccl
