#include "distributed/backend/submitter.h"

#include <c10/core/StreamGuard.h>

#include "core/check/findings.h"
#include "core/runtime/errors.h"
#include "core/runtime/wait.h"
#include "distributed/backend/emulated_collective.h"
#include "distributed/backend/input_checks.h"
#include "distributed/backend/note_call.h"
#include "distributed/backend/tracing.h"
#include "distributed/progress/flight_recorder.h"
#include "ops/common/stream_copy.h"

namespace npu::hccl {
namespace {

using driver::Kind;
using driver::Operation;
using driver::Stage;

void check_p2p_to_self(std::span<const Request> requests, int rank, bool is_batch) {
  int sends = 0, receives = 0;
  for (const Request& request : requests) {
    sends += request.operation.kind == Kind::kSend && request.operation.peer == rank;
    receives += request.operation.kind == Kind::kRecv && request.operation.peer == rank;
  }
  if (sends == receives && (is_batch || sends == 0)) return;
  raise(dist_error(Code::kParam, "A rank can send to itself only in a batch that also holds the ",
                   "matching receive. Use batch_isend_irecv, or copy the tensor."));
}

}  // namespace

c10::intrusive_ptr<Work> Submitter::submit(std::span<Request> requests,
                                           const SubmitOptions& options) {
  check_not_forked();
  if (requests.empty()) return c10::make_intrusive<Work>(shared_from_this(), Work::Unit{});
  const auto traced = trace_call(requests, rank());
  if (registration_.watchdog) {
    const CallSite site = watchdog::call_site();
    for (Request& request : requests) request.site = site;
  }
  for (const Request& request : requests) {
    if (allocator().has_unsafe_memory()) check_safety(request);
    if (settings_.nan_check && reads_nan(request)) fail_for_nan(request);
  }
  const CallStack* stack = sanitizer::checks_this_thread() ? current_call_stack() : nullptr;
  c10::intrusive_ptr<Work> work;
  bool ran_here = false;
  explain_failures_after([&] {
    const sanitizer::Unchecked as_a_whole;
    std::unique_lock lock(mutex_);
    while (is_connecting_) await_connection(lock);
    check(requests, options);
    const c10::Stream caller = current_stream(device_);
    if (stack != nullptr) sanitize(requests, caller, stack, options.async);
    ran_here =
        requests.size() == 1 && !options.async && run_here(requests.front(), caller, options);
    if (ran_here) return;
    Work::Unit unit = launch(requests, caller, options, lock);
    if (options.async) work = c10::make_intrusive<Work>(shared_from_this(), std::move(unit));
  });
  const Kind kind = requests.front().operation.kind;
  if (!work && (settings_.blocking_wait || kind == Kind::kBarrier)) {
    synchronize(current_stream(device_), name_of(kind));
  } else if (ran_here) {
    wait_until_idle(current_stream(device_));
  }
  return work;
}

// Orders the streams as launch() will, so that a race is reported before anything is launched.
void Submitter::sanitize(std::span<const Request> requests, c10::Stream caller,
                         const CallStack* stack, bool async) {
  const Event ready(caller);
  for (const Request& request : requests) {
    const c10::Stream stream = async ? own_stream(request.operation) : caller;
    ready.block(stream);
    if (!is_p2p(request.operation.kind)) follow_last_collective(stream);
    check_races(request, stream, stack, async);
  }
}

void Submitter::fail_for_nan(const Request& request) {
  const std::string where = concat("The input of ", name_of(request.operation.kind), " in group '",
                                   group_->name, "' holds NaN, at ", request.site.text(), ".");
  if (registration_.watchdog) registration_.watchdog->set_fault("nonfinite", where);
  bind(request.device);
  fail(dist_error(Code::kHccl, "On rank ", group_->global_ranks[rank()], ": ", where));
  raise_ending();
}

void Submitter::check_only(std::span<Request> requests, const SubmitOptions& options) {
  explain_failures_after([&] {
    const std::lock_guard lock(mutex_);
    check(requests, options);
  });
}

void Submitter::check(std::span<Request> requests, const SubmitOptions& options) {
  check_usable();
  const DeviceIndex device = requests.front().device;
  for (const Request& request : requests) {
    if (request.device == device) continue;
    raise(dist_error(Code::kParam, "Tensors must be on one device, but are on npu:", int{device},
                     " and npu:", int{request.device}, ". Each rank uses one device."));
  }
  check_p2p_to_self(requests, rank(), options.is_batch);
  bind_locked(device);
  for (Request& request : requests) {
    const Operation& operation = request.operation;
    try {
      communicator_->check(operation);
    } catch (const Error& refusal) {
      if (!findings::is_on()) raise(refusal);
      findings::report_refusal(refusal.message(), latest_call_stack());
    }
    if (choose_route(*communicator_, request)) continue;
    raise(dist_error(Code::kNotSupported, "hccl ", name_of(operation.kind), ": ",
                     name_of(operation.reduction), " is not supported for ", operation.dtype.name,
                     ". Convert the tensor or use another reduction."));
  }
  check_fault(device_);
}

void Submitter::check_usable() {
  if (closed_ || communicator_->failure()) raise_ending();
}

void Submitter::bind(DeviceIndex device) {
  check_not_forked();
  explain_failures_after([&] {
    const std::lock_guard lock(mutex_);
    check_usable();
    bind_locked(checked_index(device));
  });
}

void Submitter::bind_locked(DeviceIndex device) {
  if (device == device_) return;
  if (device_ >= 0) {
    raise(dist_error(Code::kParam, "Group '", group_->name, "' uses npu:", int{device_},
                     " on this rank, ", "but got a tensor on npu:", int{device},
                     ". Each rank uses one device: call ",
                     "torch.npu.set_device() first, and keep its tensors there."));
  }
  check_config(config_);
  with_torch_errors([&] { communicator_->bind(open_device(device)); });
  device_ = device;
  if (findings::is_on()) findings::note_rank(group_->global_ranks[rank()]);
}

std::optional<DeviceIndex> Submitter::device() const {
  return device_ >= 0 ? std::optional(device_.load()) : std::nullopt;
}

// A thread hand-off costs more than a small operation. Other streams are there for overlap.
bool Submitter::run_here(Request& request, c10::Stream stream, const SubmitOptions& options) {
  if (stream != default_stream(device_) || request.is_staged() || request.emulation) return false;
  follow_last_collective(stream);
  if (!driver_stream(stream).query()) return false;
  const auto record = prepare(request, options);
  driver::Launch launch{std::move(request.operation), &driver_stream(stream)};
  auto status = communicator_->run_here(launch);
  request.operation = std::move(launch.operation);
  if (!status) return false;
  track(record, status);
  if (trace::is_on()) trace_op(*record, stream);
  const bool is_done = status->stage() == Stage::kDone;
  if (registration_.watchdog) {
    const auto now = is_done ? status->ended_at() : driver::steady_now();
    add_blocked_time(now - record->created_at);
  }
  last_collective_.reset();
  if (is_done && !sanitizer::is_on()) return true;  // On a card it would not be done.
  Work::Unit unused;
  keep_memory(request, stream, /*async=*/false, unused);
  last_collective_.emplace(stream);
  return true;
}

Work::Unit Submitter::launch(std::span<Request> requests, c10::Stream caller,
                             const SubmitOptions& options, std::unique_lock<std::mutex>& lock) {
  Work::Unit unit;
  std::vector<driver::Launch> waiting;
  const auto flush = [&] {
    if (waiting.empty()) return;
    auto statuses = with_torch_errors([&] { return communicator_->launch(waiting); });
    auto record = unit.records.end() - std::ssize(waiting);
    for (auto& status : statuses) track(*record++, std::move(status));
    if (!communicator_->finish_launch({}))
      connect(std::span(unit.records).last(waiting.size()), lock);
    for (size_t i = 0; trace::is_on() && i < waiting.size(); ++i) {
      trace_op(*std::span(unit.records).last(waiting.size())[i],
               options.async ? own_stream(waiting[i].operation) : caller);
    }
    waiting.clear();
  };
  std::vector<std::pair<c10::Stream, const Staging*>> unstaged;
  const auto finish = [&] {
    flush();
    for (const auto& [stream, output] : std::exchange(unstaged, {}))
      ops::copy_on_stream(stream, output->tensor, output->buffer);
  };
  std::vector<c10::Stream> streams;
  std::optional<c10::Stream> collective_stream;
  const Event ready(caller);
  for (Request& request : requests) {
    const c10::Stream stream = options.async ? own_stream(request.operation) : caller;
    if (std::ranges::count(streams, stream) == 0) {
      streams.push_back(stream);
      ready.block(stream);
    }
    const bool transfers = is_p2p(request.operation.kind);
    if (!transfers && !collective_stream) follow_last_collective(collective_stream.emplace(stream));
    // Behind the collectives before it, which may write what is copied. A batch of transfers has
    // no order, and must stay one unit.
    const bool is_alone = request.emulation || (request.is_staged() && !transfers);
    if (is_alone) flush();
    for (const auto& [input, buffer] : request.staged_inputs)
      ops::copy_on_stream(stream, buffer, input);
    for (const Staging& each : request.staged_outputs) unstaged.emplace_back(stream, &each);
    keep_memory(request, stream, options.async, unit);
    unit.records.push_back(prepare(request, options));
    unit.outputs.insert(unit.outputs.end(), request.outputs.begin(), request.outputs.end());
    unit.has_epilogue |= request.emulation || !request.staged_outputs.empty();
    if (request.emulation) {
      const c10::StreamGuard on_stream(stream);
      const EmulatedCollective emulation(request, std::ssize(group_->global_ranks));
      waiting.push_back({emulation.operation(), &driver_stream(stream)});
      flush();
      emulation.finish();
    } else {
      waiting.push_back({std::move(request.operation), &driver_stream(stream)});
    }
    if (is_alone) finish();
  }
  finish();
  if (collective_stream) last_collective_.emplace(*collective_stream);
  if (options.async) {
    for (c10::Stream stream : streams) unit.ends.emplace_back(stream);
  }
  return unit;
}

// Collectives may be on any streams, but a communicator takes them one at a time and in order.
void Submitter::follow_last_collective(c10::Stream stream) {
  if (last_collective_) last_collective_->block(stream);
}

std::optional<StreamLease>& Submitter::lease_for(Kind kind, int peer) {
  return is_p2p(kind) ? streams_[{kind, peer}] : streams_[{Kind::kBarrier, -1}];
}

c10::Stream Submitter::own_stream(const Operation& operation) {
  std::optional<StreamLease>& lease = lease_for(operation.kind, operation.peer);
  if (!lease) lease.emplace(device_, priority_);
  return lease->get();
}

std::shared_ptr<OpRecord> Submitter::prepare(const Request& request, const SubmitOptions& options) {
  if (first_extended_ && first_extended_->has_ended()) {
    first_extended_.reset();
    extension_ = {};
  }
  auto record = std::make_shared<OpRecord>();
  record->group = group_;
  record->kind = request.operation.kind;
  record->peer = request.operation.peer;
  record->timeout = options.timeout > kNoTimeout ? bounded(options.timeout) : timeout_ + extension_;
  record->interruptions = interruption_count();
  record->is_awaited.store(!options.async, std::memory_order_relaxed);
  record->caller = making(record->kind, current_stream(device_));
  if (registration_.watchdog || trace::is_on()) note_call(*record, request);
  return record;
}

void Submitter::track(const std::shared_ptr<OpRecord>& record,
                      std::shared_ptr<driver::LaunchStatus> status) {
  record->status = std::move(status);
  if (extension_ > driver::Timeout::zero() && !first_extended_) first_extended_ = record;
  inflight_.add(record);
  if (registration_.watchdog) watchdog::flight_recorder().add(record);
}

void Submitter::keep_memory(Request& request, c10::Stream stream, bool async,
                            Work::Unit& unit) const {
  const MemoryReuse mode = settings_.memory_reuse;
  // A blocking call is waited for at once, on the stream that it runs on.
  if (!async && mode != MemoryReuse::kRecordStream) return;
  request.for_each_tensor([&](const at::Tensor& tensor) {
    const auto claim = allocator().claim(tensor.storage().data_ptr(), stream);
    if (!claim || mode == MemoryReuse::kRecordStream) return;
    unit.claims.push_back(*claim);
    if (mode == MemoryReuse::kHoldUntilWait && !is_p2p(request.operation.kind))
      unit.held.push_back(tensor);
  });
}

void Submitter::set_timeout(std::chrono::milliseconds timeout) {
  std::lock_guard lock(mutex_);
  timeout_ = bounded(timeout);
}

void Submitter::extend_timeout(std::chrono::milliseconds extension) {
  std::lock_guard lock(mutex_);
  if (first_extended_ && first_extended_->has_ended()) extension_ = {};
  first_extended_.reset();
  extension_ = bounded(duration_cast<std::chrono::milliseconds>(extension_) + bounded(extension));
}

c10::StreamId Submitter::stream_id(Kind kind, int peer) {
  std::lock_guard lock(mutex_);
  const std::optional<StreamLease>& lease = lease_for(kind, peer);
  return lease ? lease->get().id() : -1;
}

}  // namespace npu::hccl
