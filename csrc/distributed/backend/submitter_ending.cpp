// How a group fails, is stopped and is left.
#include <c10/util/ScopeExit.h>

#include <thread>

#include "core/runtime/errors.h"
#include "core/runtime/wait.h"
#include "distributed/backend/submitter.h"

namespace npu::hccl {
namespace {

// For cancelled operations to let go of their threads and of the group's memory.
constexpr auto kCancelTime = std::chrono::seconds(2);

void await_cancellation(c10::function_ref<bool()> is_done) {
  const auto deadline = std::chrono::steady_clock::now() + kCancelTime;
  while (!is_done() && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void for_each_open_device(c10::function_ref<void(driver::Device&)> visit) {
  for (DeviceIndex index = 0; index < kMaxDevices; ++index) {
    if (is_open(index)) visit(open_device(index));
  }
}

}  // namespace

void Submitter::fail(const Error& error) {
  if (const auto open = communicator()) open->fail(error);
  // A group that has not been used has no device to pass the error on to.
  if (device_ < 0)
    for_each_open_device([&](driver::Device& device) { device.fault().set(error, this); });
}

void Submitter::retire_stray_faults() {
  for_each_open_device([&](driver::Device& device) {
    has_raised_ ? device.fault().withdraw(this) : device.fault().retire(this);
  });
}

void Submitter::set_paused(bool is_paused) {
  check_not_forked();
  is_paused_ = is_paused;
  if (registration_.watchdog) registration_.watchdog->set_paused(is_paused);
}

void Submitter::stop(const Error& reason) {
  if (const auto open = communicator()) open->fail(reason);
}

void Submitter::forget_operations() {
  if (closed_ || failure()) {
    abort("its operations were dropped");
    is_forgotten_ = true;
    return;
  }
  if (inflight_.unfinished().empty()) return;
  raise(dist_error(Code::kParam, "Group '", group_->name, "' still has operations under way, ",
                   "which would lose their deadlines. Wait for them, or stop the device first."));
}

void Submitter::let_finish(driver::Timeout timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  poll_until([&] {
    return closed_ || failure() || std::chrono::steady_clock::now() >= deadline ||
           std::ranges::none_of(inflight_.unfinished(),
                                [](const auto& record) { return record->is_awaited.load(); });
  });
}

void Submitter::shut_down(std::chrono::steady_clock::time_point deadline) {
  if (in_bad_fork()) return;
  const auto leave = c10::make_scope_exit([&] { abort("it was destroyed"); });
  for (const auto& record : inflight_.unfinished()) {
    if (record->kind == driver::Kind::kRecv && !record->is_awaited) continue;
    const bool was_given_up = record->interruptions != interruption_count();
    if (closed_ || was_given_up || open_device(device_).fault().peek()) return;
    record->is_awaited = true;
    poll_until([&] { return record->has_ended() || std::chrono::steady_clock::now() >= deadline; });
    if (!record->has_ended()) {
      TORCH_WARN("The process is ending with a ", name_of(record->kind), " unfinished. ",
                 "To wait for it, call destroy_process_group() first.");
      return;
    }
    if (record->has_failed()) {
      TORCH_WARN("An operation failed while its group was being destroyed: ", ending().message());
      return;
    }
  }
}

void Submitter::abort(const std::string& reason) {
  if (in_bad_fork()) return;
  std::unique_lock lock(mutex_);
  // Set before looking, and work objects do the reverse, so no waiter slips between the two.
  if (closed_.exchange(true)) {
    lock.unlock();
    return await_cancellation([&] { return has_left_.load(); });
  }
  const auto leave = c10::make_scope_exit([&] { has_left_ = true; });
  // Before failing the group, or this rank would pass for a victim.
  if (registration_.watchdog) registration_.watchdog->unwatch(*this);
  const auto is_awaited = [](const auto& record) { return record->is_awaited.load(); };
  if (std::ranges::any_of(inflight_.unfinished(), is_awaited)) {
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
  auto streams = std::exchange(streams_, {});
  last_collective_.reset();
  lock.unlock();
  communicator->close();
  retire_stray_faults();
  for (const auto& [use, lease] : streams) {
    if (lease && sanitizer::is_on()) sanitizer::forget_work(lease->get());
  }
  streams.clear();
  if (registration_.owns_watchdog) registration_.watchdog->close();
  await_cancellation([&] { return inflight_.unfinished().empty(); });
}

std::shared_ptr<driver::Communicator> Submitter::communicator() const {
  std::lock_guard closing(closing_mutex_);
  return communicator_;
}

void Submitter::inspect(driver::Timeout elapsed) {
  const auto open = communicator();
  if (!open || device_ < 0) return;
  try {
    const auto error = inflight_.inspect(*open, device_, is_paused_ ? driver::Timeout() : elapsed);
    if (error) open->fail(*error);
  } catch (const std::exception& problem) {
    // Its operations would otherwise have no deadline.
    open->fail(dist_error(Code::kInternal, "Group '", group_->name,
                          "' cannot be checked: ", problem.what()));
  }
}

void Submitter::time_out(const OpRecord& record, driver::Timeout limit) {
  if (const auto open = communicator()) open->fail(inflight_.timed_out(record, *open, limit));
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
  if (failure()) has_raised_ = true;
  raise(error);
}

}  // namespace npu::hccl
