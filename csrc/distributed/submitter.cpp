#include "distributed/submitter.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <thread>

#include "core/errors.h"
#include "core/wait.h"
#include "distributed/bulletin.h"
#include "distributed/detour.h"
#include "distributed/gloo_network.h"
#include "distributed/monitor.h"
#include "distributed/watchdog/recorder.h"

namespace npu::hccl {
namespace {

using driver::Kind;
using driver::Operation;
using driver::Stage;

// For cancelled operations to let go of their threads and of the group's memory.
constexpr auto kCancelTime = std::chrono::seconds(2);

void retire_faults(const void* owner) {
  for (DeviceIndex index = 0; index < kMaxDevices; ++index) {
    if (is_open(index)) open_device(index).fault().retire(owner);
  }
}

CallSite call_site() {
  const auto find = watchdog::python_hooks().call_site;
  return find == nullptr ? CallSite() : find();
}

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

std::shared_ptr<Submitter> Submitter::create(const c10::intrusive_ptr<c10d::Store>& store,
                                             GroupIdentity identity, const Options& options) {
  // A forked child has neither the threads nor the memory that the destructor would touch.
  std::shared_ptr<Submitter> group(new Submitter(std::move(identity), options),
                                   [](Submitter* self) {
                                     if (!in_bad_fork()) delete self;
                                   });
  with_torch_errors([&] { group->join(store, options); });
  monitor(group);
  return group;
}

Submitter::Submitter(GroupIdentity group, const Options& options)
    : group_(std::make_shared<GroupIdentity>(std::move(group))),
      config_(options.hccl_config),
      timeout_(bounded(options.timeout)) {}

Submitter::~Submitter() {
  if (!enrolment_.watchdog) return;
  enrolment_.watchdog->unwatch(*this);
  retire_faults(this);
  if (enrolment_.is_founder) enrolment_.watchdog->close();
}

void Submitter::join(const c10::intrusive_ptr<c10d::Store>& store, const Options& options) {
  driver::Driver& driver = claim_driver();
  const auto& [name, global_ranks, rank, number] = *group_;
  const auto timeout = bounded(options.timeout);
  const auto meeting = std::make_shared<Rendezvous>(store, name, rank, global_ranks, timeout);
  const auto forget = c10::make_scope_exit([&] { meeting->set_observer(nullptr); });
  enrolment_ = watchdog::enrol(*group_, options.global_ranks_in_group.empty(), *meeting, store);
  if (const auto& job = enrolment_.watchdog) {
    diagnosis::Call call;
    call.op = "new_group";
    call.site = call_site().text();
    joining_.emplace().calls = {call};
    joining_->awaited = true;
    job->watch(*this, *group_);
    if (enrolment_.is_founder) job->start();
    meeting->set_observer([this](const Rendezvous::Progress& progress) {
      if (const auto verdict = enrolment_.watchdog->verdict())
        raise(dist_error(Code::kHccl, *verdict));
      const std::lock_guard closing(closing_mutex_);
      joining_->waited = progress.waited;
      if (progress.has_expired)
        final_failure_ = dist_error(Code::kTimeout, "Creating the group timed out.");
    });
  }
  const int size = static_cast<int>(global_ranks.size());
  std::shared_ptr<driver::Communicator> communicator = driver.create_communicator({
      .name = name,
      .rank = rank,
      .global_ranks = global_ranks,
      .is_world = options.global_ranks_in_group.empty(),
      .config = config_,
      .timeout = timeout,
      .all_gather = [meeting](const std::string& mine) { return meeting->all_gather(mine); },
      .connect_network =
          [meeting, rank = rank, size, timeout](bool is_one_host) {
            return connect_gloo(meeting->fresh_store(), rank, size, timeout, is_one_host);
          },
      .open_bulletin =
          [meeting] {
            meeting->all_gather("");
            return std::make_shared<StoreBulletin>(meeting->fresh_store(), meeting->token());
          },
  });
  const std::lock_guard closing(closing_mutex_);
  communicator_ = std::move(communicator);
  joining_.reset();
}

diagnosis::Membership Submitter::describe() {
  diagnosis::Membership view = flights_.describe();
  // The other errors are about the set-up, and speak for themselves.
  const auto error = failure();
  if (error && error->code() == Code::kTimeout) view.failure = "timeout";
  if (error && error->code() == Code::kHccl) view.failure = "error";
  const std::lock_guard closing(closing_mutex_);
  if (joining_) {
    view.state = "joining";
    view.queues = {*joining_};
  }
  return view;
}

void Submitter::fail(const Error& error) {
  if (const auto open = communicator()) open->fail(error);
  // A group that has not been used has no device to pass the error on to.
  for (DeviceIndex index = 0; device_ < 0 && index < kMaxDevices; ++index) {
    if (is_open(index)) open_device(index).fault().set(error, this);
  }
}

void Submitter::refuse_nan(const Request& request) {
  const Operation& operation = request.operation;
  if (operation.inputs.empty()) return;
  const bool is_staged = !request.originals.empty();
  const auto& tensors = operation.kind == Kind::kBroadcast ? request.outputs
                        : is_staged                        ? request.originals
                                                           : request.inputs;
  const at::NoGradGuard no_grad;
  for (const at::Tensor& tensor : tensors) {
    if (operation.dtype.arithmetic < driver::Arithmetic::kFloat16 ||
        !tensor.isnan().any().item<bool>())
      continue;
    const std::string where = concat("The input of ", name_of(operation.kind), " in group '",
                                     group_->name, "' holds NaN, at ", request.site.text(), ".");
    if (enrolment_.watchdog) enrolment_.watchdog->set_fault("nonfinite", where);
    bind(request.device);
    fail(dist_error(Code::kHccl, "On rank ", group_->global_ranks[rank()], ": ", where));
    raise_ending();
  }
}

c10::intrusive_ptr<Work> Submitter::submit(std::span<Request> requests, const Manner& manner) {
  check_not_forked();
  if (requests.empty()) return c10::make_intrusive<Work>(shared_from_this(), Work::Unit{});
  if (enrolment_.watchdog) {
    const CallSite site = call_site();
    for (Request& request : requests) request.site = site;
  }
  if (settings_.nan_check)
    std::ranges::for_each(requests, [&](const Request& each) { refuse_nan(each); });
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

void Submitter::check(std::span<const Request> requests, const Manner& manner) {
  check_usable();
  const DeviceIndex device = requests.front().device;
  for (const Request& request : requests) {
    if (request.device == device) continue;
    raise(dist_error(Code::kParam, "Tensors must be on one device, but are on npu:", int{device},
                     " and npu:", int{request.device}, ". Each rank uses one device."));
  }
  check_transfers_to_self(requests, rank(), manner.is_batch);
  bind_locked(device);
  for (const Request& request : requests) {
    const Operation& operation = request.operation;
    with_torch_errors([&] { communicator_->check(operation); });
    if (can_reduce(*communicator_, request)) continue;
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
  if (stream != default_stream(device_) || !request.originals.empty() ||
      needs_detour(*communicator_, request))
    return false;
  follow_last_collective(stream);
  if (!driver_stream(stream).query()) return false;
  const auto flight = prepare(request, manner);
  driver::Launch launch{std::move(request.operation), &driver_stream(stream)};
  auto receipt = communicator_->run_here(launch);
  request.operation = std::move(launch.operation);
  if (!receipt) return false;
  track(flight, receipt);
  const bool is_done = receipt->stage() == Stage::kDone;
  if (enrolment_.watchdog) {
    const auto now =
        is_done ? receipt->ended_at() : std::chrono::steady_clock::now().time_since_epoch();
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
    waiting.clear();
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
    if (!is_transfer(request.operation.kind) && !collective_stream) {
      follow_last_collective(collective_stream.emplace(stream));
    }
    // Behind the operations before it, which may write what is copied.
    const bool detours = needs_detour(*communicator_, request);
    if (!request.originals.empty() || detours) flush();
    for (size_t i = 0; i < request.originals.size(); ++i) {
      driver_stream(stream).copy(request.inputs[i].mutable_data_ptr(),
                                 request.originals[i].const_data_ptr(), request.inputs[i].nbytes(),
                                 driver::CopyKind::kDeviceToDevice);
    }
    keep_memory(request, stream, manner.async, unit);
    unit.flights.push_back(prepare(request, manner));
    unit.outputs.insert(unit.outputs.end(), request.outputs.begin(), request.outputs.end());
    if (!detours) {
      waiting.push_back({std::move(request.operation), &driver_stream(stream)});
      continue;
    }
    const c10::StreamGuard on_stream(stream);
    const Detour detour(*communicator_, request, std::ssize(group_->global_ranks));
    waiting.push_back({detour.operation(), &driver_stream(stream)});
    flush();
    detour.finish();
    unit.has_detour = true;
  }
  flush();
  if (collective_stream) last_collective_.emplace(*collective_stream);
  if (manner.async) {
    for (c10::Stream stream : streams) unit.ends.emplace_back(stream);
  }
  return unit;
}

// Without the lock, so that the group can be aborted meanwhile.
void Submitter::connect(std::span<const std::shared_ptr<Flight>> flights,
                        std::unique_lock<std::mutex>& lock) {
  const std::shared_ptr<driver::Communicator> open = communicator_;
  std::vector<bool> were_awaited;
  for (const auto& flight : flights) were_awaited.push_back(flight->is_awaited.exchange(true));
  is_connecting_ = true;
  lock.unlock();
  {
    const auto resume = c10::make_scope_exit([&] {
      // It would be enqueued later, behind who knows what.
      if (!open->finish_launch({})) {
        open->fail(dist_error(Code::kUnavailable, "Group '", group_->name,
                              "' was interrupted while it connected. Create a new one."));
      }
      lock.lock();
      is_connecting_ = false;
    });
    wait_until([&](driver::Timeout slice) { return open->finish_launch(slice); });
  }
  check_usable();
  for (size_t i = 0; i < flights.size(); ++i) flights[i]->is_awaited = were_awaited[i];
}

void Submitter::await_connection(std::unique_lock<std::mutex>& lock) {
  lock.unlock();
  poll_until([&] { return !is_connecting_ || closed_ || failure(); });
  lock.lock();
  check_usable();
}

uintptr_t Submitter::handle() {
  const auto current = [&] {
    const auto open = communicator();
    return open ? open->handle() : 0;
  };
  if (current() == 0) {
    Request barrier{{.kind = Kind::kBarrier}, device_, {}, {}};
    submit({&barrier, 1}, {.async = false});
  }
  return current();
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
  if (!lease) lease.emplace(device_);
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
  if (enrolment_.watchdog) flight->note_call(request);
  return flight;
}

void Submitter::track(const std::shared_ptr<Flight>& flight,
                      std::shared_ptr<driver::Receipt> receipt) {
  flight->receipt = std::move(receipt);
  if (extension_ > driver::Timeout::zero() && !first_extended_) first_extended_ = flight;
  flights_.add(flight);
  if (enrolment_.watchdog) watchdog::recorder().add(flight);
}

void Submitter::keep_memory(const Request& request, c10::Stream stream, bool async,
                            Work::Unit& unit) const {
  const MemoryReuse mode = settings_.memory_reuse;
  // A blocking call is waited for at once, on the stream that it runs on.
  if (!async && mode != MemoryReuse::kRecordStream) return;
  for (const auto* tensors : {&request.inputs, &request.outputs, &request.originals}) {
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

void Submitter::shut_down(std::chrono::steady_clock::time_point deadline) {
  if (in_bad_fork()) return;
  const auto leave = c10::make_scope_exit([&] { abort("it was destroyed"); });
  for (const auto& flight : flights_.unfinished()) {
    if (flight->kind == Kind::kRecv && !flight->is_awaited) continue;
    const bool was_given_up = flight->interruptions != interruption_count();
    if (closed_ || was_given_up || open_device(device_).fault().peek()) return;
    flight->is_awaited = true;
    poll_until([&] { return flight->has_ended() || std::chrono::steady_clock::now() >= deadline; });
    if (!flight->has_ended()) {
      TORCH_WARN("The process is ending with a ", name_of(flight->kind), " unfinished. ",
                 "To wait for it, call destroy_process_group() first.");
      return;
    }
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
  // Before failing the group, or this rank would pass for a victim.
  if (enrolment_.watchdog) enrolment_.watchdog->unwatch(*this);
  const auto is_awaited = [](const auto& flight) { return flight->is_awaited.load(); };
  if (std::ranges::any_of(flights_.unfinished(), is_awaited)) {
    communicator_->fail(dist_error(Code::kHccl, "Group '", group_->name, "' was aborted on rank ",
                                   group_->global_ranks[rank()],
                                   " with operations unfinished: ", reason, "."));
  }
  std::shared_ptr<driver::Communicator> communicator;
  {
    std::lock_guard closing(closing_mutex_);
    final_failure_ = communicator_->failure();
    communicator = std::move(communicator_);
  }
  communicator->close();
  retire_faults(this);
  streams_.clear();
  last_collective_.reset();
  lock.unlock();
  if (enrolment_.is_founder) enrolment_.watchdog->close();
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
  return failure().value_or(dist_error(Code::kUnavailable, "Group '", group_->name,
                                       "' has been destroyed or aborted. Create a new one."));
}

void Submitter::raise_ending() {
  const Error error = ending();
  // Thrown through the device, the error counts as reported.
  if (device_ >= 0) check_fault(device_);
  const auto count_as_reported = c10::make_scope_exit([is_unbound = device_ < 0 && failure()] {
    for (DeviceIndex index = 0; is_unbound && index < kMaxDevices; ++index) {
      try {
        if (is_open(index)) open_device(index).fault().check();
      } catch (const Error&) {
        // The verdict that fail() has put there meanwhile, and that is being thrown.
      }
    }
  });
  raise(error);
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
