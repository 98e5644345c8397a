#include "distributed/submitter.h"

#include <c10/util/ScopeExit.h>

#include <thread>

#include "core/errors.h"
#include "core/wait.h"
#include "distributed/monitor.h"

namespace npu::hccl {
namespace {

using driver::Kind;
using driver::Operation;
using driver::Stage;

// For cancelled operations to let go of their threads and of the group's memory.
constexpr auto kCancelTime = std::chrono::seconds(2);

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

std::shared_ptr<Submitter> Submitter::create(const driver::GroupSpec& spec) {
  // A forked child has neither the threads nor the memory that the destructor would touch.
  std::shared_ptr<Submitter> group(new Submitter(spec), [](Submitter* self) {
    if (!in_bad_fork()) delete self;
  });
  monitor(group);
  return group;
}

Submitter::Submitter(const driver::GroupSpec& spec)
    : name_(spec.name),
      rank_(spec.rank),
      global_rank_(spec.global_ranks.at(spec.rank)),
      config_(spec.config),
      flights_(spec.name, spec.global_ranks, spec.rank),
      timeout_(spec.timeout),
      communicator_(with_torch_errors([&] { return claim_driver().create_communicator(spec); })) {
  handle_ = communicator_->handle();
}

c10::intrusive_ptr<Work> Submitter::submit(std::span<Request> requests, const Manner& manner) {
  check_not_forked();
  if (requests.empty()) return c10::make_intrusive<Work>(shared_from_this(), Work::Unit{});
  std::unique_lock lock(mutex_);
  check(requests, manner);
  const c10::Stream caller = current_stream(device_);

  const bool alone = requests.size() == 1 && !manner.async;
  bool blocks = alone && run_here(requests.front(), caller, manner);
  if (!blocks) {
    Work::Unit unit = launch(requests, caller, manner);
    if (manner.async) return c10::make_intrusive<Work>(shared_from_this(), std::move(unit));
    blocks = settings_.blocking_wait || requests.front().operation.kind == Kind::kBarrier;
  }
  lock.unlock();
  if (blocks) synchronize(caller);
  return nullptr;
}

void Submitter::check(std::span<const Request> requests, const Manner& manner) {
  check_usable();
  for (const auto& [operation, device, inputs, outputs] : requests) {
    if (device != requests.front().device) {
      raise(dist_error(Code::kParam, "Tensors must be on one device, but are on npu:",
                       int{requests.front().device}, " and npu:", int{device},
                       ". Each rank uses one device."));
    }
    if (operation.reduction != driver::Reduction::kNone &&
        !communicator_->can_reduce(operation.dtype, operation.reduction)) {
      raise(dist_error(Code::kNotSupported, "hccl ", name_of(operation.kind), ": ",
                       name_of(operation.reduction), " is not supported for ", operation.dtype.name,
                       ". Convert the tensor or use another reduction."));
    }
  }
  check_transfers_to_self(requests, rank_, manner.is_batch);
  bind_locked(requests.front().device);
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
    raise(dist_error(Code::kParam, "Group '", name_, "' uses npu:", int{device_}, " on this rank, ",
                     "but got a tensor on npu:", int{device}, ". Each rank uses one device: call ",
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
  if (stream != default_stream(device_)) return false;
  follow_last_collective(stream);
  driver::Launch launch{std::move(request.operation), &driver_stream(stream)};
  auto receipt = communicator_->run_here(launch);
  request.operation = std::move(launch.operation);
  if (!receipt) return false;
  last_collective_.reset();
  if (receipt->stage() == Stage::kDone && extension_ == driver::Timeout::zero()) {
    ++collectives_.count;
    return true;
  }
  Work::Unit unused;
  keep_memory(request, stream, /*async=*/false, unused);
  track(request.operation, std::move(receipt), manner);
  last_collective_.emplace(stream);
  return true;
}

Work::Unit Submitter::launch(std::span<Request> requests, c10::Stream caller,
                             const Manner& manner) {
  std::vector<driver::Launch> launches;
  std::vector<c10::Stream> streams, distinct;
  std::optional<c10::Stream> collective_stream;
  const Event ready(caller);
  for (const Request& request : requests) {
    const c10::Stream stream = manner.async ? own_stream(lane_of(request.operation)) : caller;
    if (std::ranges::count(distinct, stream) == 0) {
      distinct.push_back(stream);
      ready.block(stream);
    }
    if (!is_transfer(request.operation.kind)) collective_stream = stream;
    streams.push_back(stream);
    launches.push_back({request.operation, &driver_stream(stream)});
  }
  if (collective_stream) follow_last_collective(*collective_stream);

  auto receipts = with_torch_errors([&] { return communicator_->launch(launches); });

  if (collective_stream) last_collective_.emplace(*collective_stream);
  Work::Unit unit;
  for (size_t i = 0; i < requests.size(); ++i) {
    unit.flights.push_back(track(requests[i].operation, std::move(receipts[i]), manner));
    keep_memory(requests[i], streams[i], manner.async, unit);
    std::ranges::move(requests[i].outputs, std::back_inserter(unit.outputs));
  }
  if (manner.async) {
    for (c10::Stream stream : distinct) unit.ends.emplace_back(stream);
  }
  return unit;
}

// Collectives may be on any streams, but a communicator takes them one at a time and in order.
void Submitter::follow_last_collective(c10::Stream stream) {
  if (last_collective_) last_collective_->block(stream);
}

Submitter::Lane& Submitter::lane_of(const Operation& operation) {
  return is_transfer(operation.kind) ? transfers_[{operation.kind, operation.peer}] : collectives_;
}

c10::Stream Submitter::own_stream(Lane& lane) {
  if (!lane.stream) lane.stream.emplace(device_);
  return lane.stream->get();
}

std::shared_ptr<Flight> Submitter::track(const Operation& operation,
                                         std::shared_ptr<driver::Receipt> receipt,
                                         const Manner& manner) {
  if (first_extended_ && first_extended_->has_ended()) {
    first_extended_.reset();
    extension_ = {};
  }
  const driver::Timeout timeout =
      manner.timeout > kNoTimeout ? manner.timeout : timeout_ + extension_;
  std::shared_ptr<Flight> flight(new Flight{operation.kind, operation.peer,
                                            ++lane_of(operation).count, timeout, std::move(receipt),
                                            interruption_count(), !manner.async});
  if (extension_ > driver::Timeout::zero() && !first_extended_) first_extended_ = flight;
  flights_.add(flight);
  return flight;
}

void Submitter::keep_memory(const Request& request, c10::Stream stream, bool async,
                            Work::Unit& unit) const {
  const MemoryReuse mode = settings_.memory_reuse;
  // A blocking call is waited for at once, on the stream that it runs on.
  if (!async && mode != MemoryReuse::kRecordStream) return;
  for (const auto* tensors : {&request.inputs, &request.outputs}) {
    for (const at::Tensor& tensor : *tensors) {
      const auto claim = allocator().claim(tensor.storage().data_ptr(), stream);
      if (!claim || mode == MemoryReuse::kRecordStream) continue;
      unit.claims.push_back(*claim);
      if (mode == MemoryReuse::kHoldUntilWait && !is_transfer(request.operation.kind)) {
        unit.held.push_back(tensor);
      }
    }
  }
}

void Submitter::shut_down() {
  if (in_bad_fork()) return;
  const auto leave = c10::make_scope_exit([&] { abort("it was destroyed"); });
  for (const auto& flight : flights_.unfinished()) {
    if (flight->kind == Kind::kRecv && !flight->is_awaited) continue;
    const bool was_given_up = flight->interruptions != interruption_count();
    if (closed_ || was_given_up || open_device(device_).fault().peek()) return;
    flight->is_awaited = true;
    poll_until([&] { return flight->has_ended(); });
    if (flight->has_failed()) {
      TORCH_WARN("An operation failed while its group was being destroyed: ", ending().message());
      return;
    }
  }
}

void Submitter::abort(const std::string& reason) {
  if (in_bad_fork()) return;
  std::unique_lock lock(mutex_);
  // Set before looking, and work objects do the reverse, so no waiter slips between the two.
  if (closed_.exchange(true)) return;
  const auto is_awaited = [](const auto& flight) { return flight->is_awaited.load(); };
  if (std::ranges::any_of(flights_.unfinished(), is_awaited)) {
    communicator_->fail(dist_error(Code::kHccl, "Group '", name_, "' was aborted on rank ",
                                   global_rank_, " with operations unfinished: ", reason, "."));
  }
  std::shared_ptr<driver::Communicator> communicator;
  {
    std::lock_guard closing(closing_mutex_);
    final_failure_ = communicator_->failure();
    communicator = std::move(communicator_);
  }
  communicator->close();
  collectives_.stream.reset();
  transfers_.clear();
  last_collective_.reset();
  lock.unlock();
  const auto deadline = std::chrono::steady_clock::now() + kCancelTime;
  while (!flights_.unfinished().empty() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::shared_ptr<driver::Communicator> Submitter::communicator() const {
  std::lock_guard closing(closing_mutex_);
  return communicator_;
}

void Submitter::inspect(driver::Timeout elapsed) {
  const auto open = communicator();
  if (!open || device_ < 0) return;
  if (const auto error = flights_.inspect(*open, device_, elapsed)) open->fail(*error);
}

void Submitter::time_out(const Flight& flight, driver::Timeout limit) {
  if (const auto open = communicator()) open->fail(flights_.timed_out(flight, *open, limit));
  raise_ending();
}

std::optional<Error> Submitter::failure() {
  check_not_forked();
  std::lock_guard closing(closing_mutex_);
  return communicator_ ? communicator_->failure() : final_failure_;
}

Error Submitter::ending() {
  return failure().value_or(dist_error(Code::kUnavailable, "Group '", name_,
                                       "' has been destroyed or aborted. Create a new one."));
}

void Submitter::raise_ending() {
  const Error error = ending();
  // Thrown through the device, the error counts as reported.
  if (device_ >= 0) check_fault(device_);
  raise(error);
}

void Submitter::set_timeout(driver::Timeout timeout) {
  std::lock_guard lock(mutex_);
  timeout_ = timeout;
}

void Submitter::extend_timeout(driver::Timeout extension) {
  std::lock_guard lock(mutex_);
  if (first_extended_ && first_extended_->has_ended()) extension_ = {};
  first_extended_.reset();
  extension_ += extension;
}

c10::StreamId Submitter::stream_id(Kind kind, int peer) {
  std::lock_guard lock(mutex_);
  const Lane& lane = lane_of({.kind = kind, .peer = peer});
  return lane.stream ? lane.stream->get().id() : -1;
}

}  // namespace npu::hccl
