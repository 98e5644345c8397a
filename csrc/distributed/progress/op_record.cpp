#include "distributed/progress/op_record.h"

namespace npu::hccl {

std::string title_of(driver::Kind kind, int rank, int peer) {
  const std::string title = concat("hccl:", name_of(kind));
  if (!is_p2p(kind)) return title;
  return concat(title, " ", rank, kind == driver::Kind::kSend ? "->" : "<-", peer);
}

void OpRecord::note_wait(Caller waiter) {
  if (!is_awaited || !is_background(waiter)) caller = waiter;
  is_awaited = true;
}

bool OpRecord::listens() const {
  using enum driver::Kind;
  const bool receives =
      (kind == kRecv || kind == kBroadcast || kind == kScatter) && peer != group->rank;
  return receives && !site.is_checkpoint && is_background(caller);
}

watchdog::Call OpRecord::as_call() const {
  const auto age = driver::steady_now() - created_at;
  return {.op = name_of(kind),
          .sequence = sequence,
          .count = count,
          .dtype = dtype.name,
          .reduction = reduction == driver::Reduction::kNone ? "" : name_of(reduction),
          .root = peer < 0 || is_p2p(kind) ? -1 : group->global_ranks[peer],
          .tag = tag,
          .site = site.text(),
          .label = site.label == nullptr ? "" : *site.label,
          .age = std::chrono::duration<double>(age).count(),
          .sends = sends,
          .expects = expects,
          .waited = std::chrono::duration<double>(waited.load()).count()};
}

}  // namespace npu::hccl
