#include "distributed/submitter.h"

#include <c10/core/StreamGuard.h>

#include "core/errors.h"
#include "core/wait.h"
#include "distributed/detour.h"
#include "distributed/input_checks.h"
#include "distributed/tracing.h"
#include "distributed/watchdog/recorder.h"
#include "ops/stream_copy.h"

namespace npu::hccl {
namespace {

using driver::Kind;
using driver::Operation;
using driver::Stage;

void check_transfers_to_self(std::span<const Request> requests, int rank, bool is_batch) {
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

c10::intrusive_ptr<Work> Submitter::submit(std::span<Request> requests, const Manner& manner) {
  check_not_forked();
  if (requests.empty()) return c10::make_intrusive<Work>(shared_from_this(), Work::Unit{});
  const auto traced = trace_call(requests, rank());
  if (enrolment_.watchdog) {
    const CallSite site = watchdog::call_site();
    for (Request& request : requests) request.site = site;
  }
  for (const Request& request : requests) {
    if (allocator().has_unsafe_memory()) check_safety(request);
    if (settings_.nan_check && reads_nan(request)) fail_for_nan(request);
  }
  std::unique_lock lock(mutex_);
  while (is_connecting_) await_connection(lock);
  check(requests, manner);
  const c10::Stream caller = current_stream(device_);

  const bool alone = requests.size() == 1 && !manner.async;
  bool blocks = alone && run_here(requests.front(), caller, manner);
  if (!blocks) {
    Work::Unit unit = launch(requests, caller, manner, lock);
    if (manner.async) return c10::make_intrusive<Work>(shared_from_this(), std::move(unit));
    blocks = settings_.blocking_wait || requests.front().operation.kind == Kind::kBarrier;
  }
  lock.unlock();
  if (blocks) synchronize(caller);
  return nullptr;
}

void Submitter::fail_for_nan(const Request& request) {
  const std::string where = concat("The input of ", name_of(request.operation.kind), " in group '",
                                   group_->name, "' holds NaN, at ", request.site.text(), ".");
  if (enrolment_.watchdog) enrolment_.watchdog->set_fault("nonfinite", where);
  bind(request.device);
  fail(dist_error(Code::kHccl, "On rank ", group_->global_ranks[rank()], ": ", where));
  raise_ending();
}

void Submitter::check_only(std::span<Request> requests, const Manner& manner) {
  const std::lock_guard lock(mutex_);
  check(requests, manner);
}

void Submitter::check(std::span<Request> requests, const Manner& manner) {
  check_usable();
  const DeviceIndex device = requests.front().device;
  for (const Request& request : requests) {
    if (request.device == device) continue;
    raise(dist_error(Code::kParam, "Tensors must be on one device, but are on npu:", int{device},
                     " and npu:", int{request.device}, ". Each rank uses one device."));
  }
  check_transfers_to_self(requests, rank(), manner.is_batch);
  bind_locked(device);
  for (Request& request : requests) {
    const Operation& operation = request.operation;
    with_torch_errors([&] { communicator_->check(operation); });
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
  std::lock_guard lock(mutex_);
  check_usable();
  bind_locked(checked_index(device));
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
}

std::optional<DeviceIndex> Submitter::device() const {
  return device_ >= 0 ? std::optional(device_.load()) : std::nullopt;
}

// A thread hand-off costs more than a small operation. Other streams are there for overlap.
bool Submitter::run_here(Request& request, c10::Stream stream, const Manner& manner) {
  if (stream != default_stream(device_) || request.is_staged() || request.detour) return false;
  follow_last_collective(stream);
  if (!driver_stream(stream).query()) return false;
  const auto flight = prepare(request, manner);
  driver::Launch launch{std::move(request.operation), &driver_stream(stream)};
  auto receipt = communicator_->run_here(launch);
  request.operation = std::move(launch.operation);
  if (!receipt) return false;
  track(flight, receipt);
  if (trace::is_on()) trace_flight(*flight, stream);
  const bool is_done = receipt->stage() == Stage::kDone;
  if (enrolment_.watchdog) {
    const auto now = is_done ? receipt->ended_at() : driver::steady_now();
    add_blocked_time(now - flight->created_at);
  }
  last_collective_.reset();
  if (is_done) return true;
  Work::Unit unused;
  keep_memory(request, stream, /*async=*/false, unused);
  last_collective_.emplace(stream);
  return true;
}

Work::Unit Submitter::launch(std::span<Request> requests, c10::Stream caller, const Manner& manner,
                             std::unique_lock<std::mutex>& lock) {
  Work::Unit unit;
  std::vector<driver::Launch> waiting;
  const auto flush = [&] {
    if (waiting.empty()) return;
    auto receipts = with_torch_errors([&] { return communicator_->launch(waiting); });
    auto flight = unit.flights.end() - std::ssize(waiting);
    for (auto& receipt : receipts) track(*flight++, std::move(receipt));
    if (!communicator_->finish_launch({}))
      connect(std::span(unit.flights).last(waiting.size()), lock);
    for (size_t i = 0; trace::is_on() && i < waiting.size(); ++i) {
      trace_flight(*std::span(unit.flights).last(waiting.size())[i],
                   manner.async ? own_stream(waiting[i].operation) : caller);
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
    const c10::Stream stream = manner.async ? own_stream(request.operation) : caller;
    if (std::ranges::count(streams, stream) == 0) {
      streams.push_back(stream);
      ready.block(stream);
    }
    const bool transfers = is_transfer(request.operation.kind);
    if (!transfers && !collective_stream) follow_last_collective(collective_stream.emplace(stream));
    // Behind the collectives before it, which may write what is copied. A batch of transfers has
    // no order, and must stay one unit.
    const bool is_alone = request.detour || (request.is_staged() && !transfers);
    if (is_alone) flush();
    for (const auto& [input, buffer] : request.staged_inputs)
      ops::copy_on_stream(stream, buffer, input);
    for (const Staging& each : request.staged_outputs) unstaged.emplace_back(stream, &each);
    keep_memory(request, stream, manner.async, unit);
    unit.flights.push_back(prepare(request, manner));
    unit.outputs.insert(unit.outputs.end(), request.outputs.begin(), request.outputs.end());
    unit.has_epilogue |= request.detour || !request.staged_outputs.empty();
    if (request.detour) {
      const c10::StreamGuard on_stream(stream);
      const Detour detour(request, std::ssize(group_->global_ranks));
      waiting.push_back({detour.operation(), &driver_stream(stream)});
      flush();
      detour.finish();
    } else {
      waiting.push_back({std::move(request.operation), &driver_stream(stream)});
    }
    if (is_alone) finish();
  }
  finish();
  if (collective_stream) last_collective_.emplace(*collective_stream);
  if (manner.async) {
    for (c10::Stream stream : streams) unit.ends.emplace_back(stream);
  }
  return unit;
}

// Collectives may be on any streams, but a communicator takes them one at a time and in order.
void Submitter::follow_last_collective(c10::Stream stream) {
  if (last_collective_) last_collective_->block(stream);
}

std::optional<StreamLease>& Submitter::lease_for(Kind kind, int peer) {
  return is_transfer(kind) ? streams_[{kind, peer}] : streams_[{Kind::kBarrier, -1}];
}

c10::Stream Submitter::own_stream(const Operation& operation) {
  std::optional<StreamLease>& lease = lease_for(operation.kind, operation.peer);
  if (!lease) lease.emplace(device_, priority_);
  return lease->get();
}

std::shared_ptr<Flight> Submitter::prepare(const Request& request, const Manner& manner) {
  if (first_extended_ && first_extended_->has_ended()) {
    first_extended_.reset();
    extension_ = {};
  }
  auto flight = std::make_shared<Flight>();
  flight->group = group_;
  flight->kind = request.operation.kind;
  flight->peer = request.operation.peer;
  flight->timeout = manner.timeout > kNoTimeout ? bounded(manner.timeout) : timeout_ + extension_;
  flight->interruptions = interruption_count();
  flight->is_awaited.store(!manner.async, std::memory_order_relaxed);
  flight->caller = making(flight->kind, current_stream(device_));
  if (enrolment_.watchdog || trace::is_on()) flight->note_call(request);
  return flight;
}

void Submitter::track(const std::shared_ptr<Flight>& flight,
                      std::shared_ptr<driver::Receipt> receipt) {
  flight->receipt = std::move(receipt);
  if (extension_ > driver::Timeout::zero() && !first_extended_) first_extended_ = flight;
  flights_.add(flight);
  if (enrolment_.watchdog) watchdog::recorder().add(flight);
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
    if (mode == MemoryReuse::kHoldUntilWait && !is_transfer(request.operation.kind))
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
