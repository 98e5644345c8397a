#include "distributed/backend/work.h"

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "core/graph/capture.h"
#include "core/runtime/errors.h"
#include "core/runtime/wait.h"
#include "distributed/backend/submitter.h"

namespace npu::hccl {
namespace {

using c10d::OpType;
using driver::Kind;

OpType type_of(const Work::Unit& unit) {
  if (unit.records.size() != 1) return OpType::COALESCED;
  switch (unit.records.front()->kind) {
    case Kind::kBarrier:
      return OpType::BARRIER;
    case Kind::kAllReduce:
      return OpType::ALLREDUCE;
    case Kind::kReduce:
      return OpType::REDUCE;
    case Kind::kReduceScatter:
      return OpType::REDUCE_SCATTER;
    case Kind::kBroadcast:
      return OpType::BROADCAST;
    case Kind::kAllGather:
      return OpType::ALLGATHER;
    case Kind::kGather:
      return OpType::GATHER;
    case Kind::kScatter:
      return OpType::SCATTER;
    case Kind::kAllToAll:
      return OpType::ALLTOALL;
    case Kind::kSend:
      return OpType::SEND;
    case Kind::kRecv:
      return OpType::RECV;
  }
  return OpType::UNKNOWN;
}

}  // namespace

Work::Work(std::shared_ptr<Submitter> group, Unit unit)
    : c10d::Work(group->rank(), type_of(unit)), group_(std::move(group)), unit_(std::move(unit)) {}

bool Work::wait(std::chrono::milliseconds timeout) {
  synchronize();
  const bool is_captured = std::ranges::any_of(unit_.ends, &Event::is_in_capture);
  const bool always_blocks = group_->settings().blocking_wait && !is_captured;
  if (timeout != kNoTimeout || opType_ == OpType::BARRIER || always_blocks) {
    block_caller(timeout);
  }
  return true;
}

void Work::synchronize() {
  check_not_forked();
  if (unit_.ends.empty()) return;
  const c10::Stream stream = current_stream(unit_.ends.front().device());
  order_after(stream);
  raise_if_failed();

  std::unique_lock lock(mutex_);
  const auto claims = std::exchange(unit_.claims, {});
  const auto held = std::exchange(unit_.held, {});
  lock.unlock();
  const bool even_if_freed = group_->settings().memory_reuse == MemoryReuse::kAlsoFreedEarly;
  for (const Allocator::Claim& claim : claims) allocator().settle(claim, stream, even_if_freed);
  if (c10d::allow_inflight_collective_as_graph_input()) {
    c10d::unregister_work(c10::intrusive_ptr<Work>::unsafe_reclaim_from_nonowning(this));
  }
}

void Work::order_after(c10::Stream stream) {
  for (const auto& record : unit_.records) record->note_wait(awaiting(stream));
  for (const Event& end : unit_.ends) end.block(stream);
}

void Work::block_caller(std::chrono::milliseconds timeout) {
  if (timeout != kNoTimeout) {
    const auto deadline = std::chrono::steady_clock::now() + bounded(timeout);
    poll_until([&] { return isCompleted() || std::chrono::steady_clock::now() >= deadline; });
    for (const auto& record : unit_.records) {
      if (!record->has_ended()) group_->time_out(*record, timeout);
    }
  }
  for (const Event& end : unit_.ends) end.synchronize();
  raise_if_failed();
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  std::lock_guard lock(mutex_);
  if (future_) return future_;
  std::vector<c10::Device> devices;
  std::optional<StreamLease> lease;
  c10::OptionalStreamGuard guard;
  if (!unit_.ends.empty()) {
    // A future takes its event from the current stream. The group's own may have later work on it.
    const c10::Stream stream = lease.emplace(unit_.ends.front().device()).get();
    order_after(stream);
    guard.reset_stream(stream);
    devices.push_back(stream.device());
  }
  future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
  if (const std::exception_ptr error = exception()) {
    future_->setError(error);
  } else {
    future_->markCompleted(c10::IValue(unit_.outputs));
  }
  return future_;
}

bool Work::isCompleted() {
  for (const Event& end : unit_.ends) {
    if (const auto capture = end.capture()) {
      capture->refuse("Asking whether an operation has completed", "Call wait() with no timeout.");
    }
  }
  if (!std::ranges::all_of(unit_.records, &OpRecord::has_ended)) return false;
  if (unit_.has_epilogue && !has_failed() && !std::ranges::all_of(unit_.ends, &Event::query))
    return false;
  std::ranges::for_each(unit_.ends, &Event::note_reached);
  return true;
}

std::exception_ptr Work::exception() const {
  if (!has_failed()) return nullptr;
  try {
    raise(group_->ending());
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

bool Work::has_failed() const {
  const bool is_cancelled = group_->is_closed();
  return std::ranges::any_of(unit_.records, [&](const auto& record) {
    return (is_cancelled && !record->has_ended()) || record->has_failed();
  });
}

void Work::raise_if_failed() const {
  if (has_failed() && !group_->is_forgotten()) group_->raise_ending();
}

void Work::abort() {
  if (!isCompleted()) group_->abort("Work.abort() was called");
}

int Work::sourceRank() const {
  return opType_ == OpType::RECV ? unit_.records.front()->peer : c10d::Work::sourceRank();
}

uint64_t Work::getSequencenumber() const {
  return unit_.records.empty() ? 0 : unit_.records.back()->sequence;
}

float Work::getDuration() const {
  raise_if_failed();
  if (unit_.records.empty()) return 0;
  driver::Timeout start = driver::Timeout::max(), end = driver::Timeout::min();
  for (const auto& record : unit_.records) {
    if (!record->has_ended()) {
      raise(dist_error(Code::kUnavailable, "An operation has no duration until it has ended."));
    }
    start = std::min(start, record->status->started_at());
    end = std::max(end, record->status->ended_at());
  }
  return std::chrono::duration<float, std::milli>(end - start).count();
}

}  // namespace npu::hccl
