#include "distributed/backend/recovery.h"

#include <ranges>

#include "core/runtime/errors.h"
#include "distributed/backend/deadline_thread.h"
#include "distributed/backend/submitter.h"

namespace npu::hccl {
namespace {

struct Recovery {
  std::timed_mutex mutex;  // Held for a whole step.
  bool is_stopped = false;
  std::string earlier_error;  // The stop hides it.
};

Recovery& recovery_of(DeviceIndex index) {
  static auto& all = *new std::array<Recovery, kMaxDevices>;
  return all[index];
}

std::unique_lock<std::timed_mutex> lock_recovery(DeviceIndex index) {
  open_device(index);
  std::unique_lock lock(recovery_of(index).mutex, std::defer_lock);
  wait_until([&](driver::Timeout slice) { return lock.try_lock_for(slice); });
  return lock;
}

// A group without a device yet may be meant for this one.
std::vector<std::shared_ptr<Submitter>> groups_on(DeviceIndex index) {
  auto groups = open_groups();
  std::erase_if(groups,
                [&](const auto& group) { return group->device().value_or(index) != index; });
  return groups;
}

std::optional<Error> present_error(DeviceIndex index) {
  // A card tells of failed work only when it is asked.
  driver_stream(default_stream(index)).query();
  return open_device(index).fault().peek();
}

// A group's error may quote that of another rank's device.
std::string own_error(DeviceIndex index) {
  const auto error = present_error(index);
  return error && error->module() != Module::kDist ? error->message() : "";
}

void stop_locked(DeviceIndex index) {
  Recovery& recovery = recovery_of(index);
  driver::Device& device = open_device(index);
  const auto groups = groups_on(index);
  if (!recovery.is_stopped) recovery.earlier_error = own_error(index);
  for (const auto& group : groups) group->set_paused(true);
  const std::string text =
      concat("FORCE STOP. stop_device() was called for npu:", int{index},
             ". On every rank, call stop_device(), restart_device() and reinit_process_group().");
  if (!std::exchange(recovery.is_stopped, true))
    device.fault().supersede(framework_error(Code::kAcl, text), &recovery);
  const Error reason = dist_error(Code::kHccl, text);
  for (const auto& group : groups) group->stop(reason);
  with_torch_errors([&] { device.abort(reason); });
}

}  // namespace

void stop_device(DeviceIndex index) {
  const auto lock = lock_recovery(index);
  stop_locked(index);
}

void restart_device(DeviceIndex index) {
  const auto lock = lock_recovery(index);
  Recovery& recovery = recovery_of(index);
  if (!recovery.is_stopped) {
    if (!present_error(index)) return;
    stop_locked(index);
  }
  // Newest first, so that the default group and its watchdog go last.
  const auto groups = groups_on(index);
  for (const auto& group : groups | std::views::reverse) {
    group->abort("its device was restarted");
    group->forget_operations();
  }
  driver::Device& device = open_device(index);
  with_torch_errors([&] { device.repair(); });
  device.fault().clear();
  recovery.is_stopped = false;
  // For a watchdog that lives on, with a default group on another device.
  for (const auto& group : groups) group->set_paused(false);
  synchronize_device(index);
}

Damage find_damage(DeviceIndex index) {
  const auto lock = lock_recovery(index);
  const Recovery& recovery = recovery_of(index);
  const std::string text = recovery.is_stopped ? recovery.earlier_error : own_error(index);
  return {with_torch_errors([&] { return open_device(index).bad_memory(); }), text};
}

}  // namespace npu::hccl
