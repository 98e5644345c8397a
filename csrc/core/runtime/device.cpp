#include "core/runtime/device.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <cstdio>

#include "core/check/findings.h"
#include "core/check/sanitizer.h"
#include "core/runtime/errors.h"
#include "core/runtime/runtime_options.h"
#include "driver/api/absent_driver.h"
#include "util/settings.h"

namespace npu {
namespace {

// Never destroyed: tensors and stream threads may outlive static destructors.
struct Runtime {
  std::unique_ptr<driver::Driver> driver =
      std::make_unique<driver::AbsentDriver>("torch_npu has not registered its device.");
  std::mutex mutex;
  std::string notice;
  std::atomic<bool> has_suffix_device{false};  // The one that was set, or else the first opened.
  void (*operators)() = nullptr;
  std::once_flag has_operators;
  driver::Inventory inventory;  // Set before `count`.
  std::atomic<int> count{0};
  std::atomic<DeviceIndex> chosen_device{0};  // By set_device, or on the main thread.
  std::atomic<bool> is_finalized{false};
  std::array<std::atomic<driver::Device*>, kMaxDevices> devices{};
};

Runtime* const runtime = new Runtime;
bool forked = false;

thread_local DeviceIndex current = 0;
thread_local bool selected = false;

// For a call that names no device. A thread that has not chosen one follows the program.
driver::Driver& driver_for_this_thread() {
  runtime->driver->prefer(selected || current != 0 ? current : runtime->chosen_device.load());
  return *runtime->driver;
}

}  // namespace

void set_driver(std::unique_ptr<driver::Driver> chosen, std::string notice, void (*operators)()) {
  runtime->operators = operators;
  runtime->driver = std::move(chosen);
  runtime->notice = std::move(notice);
}

void register_operators() {
  if (runtime->operators != nullptr) std::call_once(runtime->has_operators, runtime->operators);
}

driver::Driver& chosen_driver() {
  return *runtime->driver;
}

driver::Driver& claim_driver() {
  check_not_forked();
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return driver_for_this_thread();
}

bool in_bad_fork() {
  return forked || runtime->is_finalized.load(std::memory_order_relaxed);
}

void check_not_forked() {
  if (!forked) return;
  raise(framework_error(Code::kUnavailable,
                        "Cannot re-initialize NPU in forked subprocess: its parent had already "
                        "used the NPU. Use the 'spawn' start method of multiprocessing, or fork "
                        "before the first use of a device."));
}

driver::Inventory inventory() {
  return is_initialized() ? runtime->inventory : runtime->driver->inventory();
}

void initialize() {
  if (is_initialized()) return;
  std::lock_guard lock(runtime->mutex);
  if (is_initialized()) return;
  const driver::Inventory found = runtime->driver->inventory();
  if (found.count == 0) {
    raise(framework_error(Code::kUnavailable, "No NPU is available. ", found.problem));
  }
  runtime_options() = read_runtime_options();
  if (findings::is_wanted()) findings::start();
  if (runtime_options().sanitizes) sanitizer::start();
  register_operators();
  driver::OperatorControls& controls = runtime->driver->operator_controls();
  with_torch_errors([&] {
    controls.start();
    if (runtime_options().saturates) controls.saturate();
  });
  runtime->inventory = found;
  runtime->count = std::min<int>(found.count, kMaxDevices);
}

bool is_initialized() {
  return runtime->count.load() > 0;
}

void finalize() {
  if (!runtime->is_finalized.exchange(true)) runtime->driver->finalize();
}

driver::OperatorControls& operator_controls() {
  check_not_forked();
  initialize();
  return driver_for_this_thread().operator_controls();
}

DeviceIndex checked_index(int64_t index) {
  initialize();
  if (index == -1) return current;
  const int count = runtime->count.load();
  if (index < 0 || index >= count) {
    const std::string& problem = runtime->inventory.problem;
    raise(framework_error(Code::kValue, "Invalid device index ", index, ": this process has ",
                          count, count == 1 ? " NPU" : " NPUs", ". Use an index from 0 to ",
                          count - 1, ". ",
                          problem.empty() ? "ASCEND_RT_VISIBLE_DEVICES and, on the host driver, "
                                            "TORCH_NPU_HOST_DEVICES set the number."
                                          : problem));
  }
  return static_cast<DeviceIndex>(index);
}

driver::Device& open_device(DeviceIndex index) {
  check_not_forked();
  std::atomic<driver::Device*>& slot = runtime->devices[checked_index(index)];
  if (driver::Device* device = slot.load()) return *device;
  std::lock_guard lock(runtime->mutex);
  if (slot.load() == nullptr) {
    slot = with_torch_errors([&] { return claim_driver().open(checked_index(index)).release(); });
    if (!runtime->has_suffix_device.exchange(true)) set_suffix_device(checked_index(index));
    const std::string notice = std::exchange(runtime->notice, "");
    if (settings::text("LOCAL_RANK").value_or("0") == "0") std::fputs(notice.c_str(), stderr);
  }
  return *slot.load();
}

bool is_open(DeviceIndex index) {
  return !forked && index >= 0 && index < kMaxDevices && runtime->devices[index].load() != nullptr;
}

void check_fault(DeviceIndex index) {
  with_torch_errors([&] { open_device(index).fault().check(); });
}

DeviceIndex current_device() {
  return current;
}

DeviceIndex exchange_device(DeviceIndex checked) noexcept {
  return std::exchange(current, checked);
}

void select_device(int64_t index) {
  current = checked_index(index);
  selected = true;
  // Not on any thread: autograd has one for each device, which selects it.
  thread_local const bool is_main_thread = gettid() == getpid();
  if (is_main_thread) runtime->chosen_device = current;
}

void set_device(int64_t index) {
  check_not_forked();
  select_device(index);
  runtime->chosen_device = current;
  runtime->has_suffix_device = true;
  set_suffix_device(current);
}

bool has_selected_device() {
  return selected;
}

}  // namespace npu
