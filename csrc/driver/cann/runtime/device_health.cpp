// Failed work, and the vendor's way back: read the error, abort, repair.
#include <algorithm>

#include "driver/cann/abi/hccl.h"
#include "driver/cann/runtime/device.h"

namespace npu::cann {
namespace {

constexpr uint32_t kAbortMilliseconds = 30'000;
// A destroy that takes longer is itself waiting for the abort.
constexpr auto kListTimeout = std::chrono::seconds(10);
constexpr size_t kMostBadRanges = 128;

}  // namespace

bool Device::check(Library library, const char* call, int code) {
  if (code == 0) return true;
  const Error error = vendor_error(library, call, code);
  if (!is_task_error(code)) throw error;
  // An abort of ours has put its reason where it belongs.
  if ((code == kForceStopped || code == kStreamAborted) && expects_abort_) return false;
  const std::lock_guard lock(listeners_mutex_);
  if (is_stopped_.exchange(true)) return false;
  // A collective that fails is the job's failure, and may be another rank's fault.
  bool is_claimed = false;
  for (ErrorListener* listener : error_listeners_) {
    if (is_local_fault(code) || !listener->has_work()) continue;
    listener->fail(dist_error(Code::kHccl, error.message()));
    is_claimed = true;
  }
  if (!is_claimed)
    fault().set(framework_error(Code::kAcl, "On npu:", torch_index_, ": ", error.message()), this);
  return false;
}

void Device::add_error_listener(ErrorListener& listener) {
  const std::lock_guard lock(listeners_mutex_);
  error_listeners_.push_back(&listener);
}

void Device::remove_error_listener(ErrorListener& listener) {
  const std::lock_guard lock(listeners_mutex_);
  std::erase(error_listeners_, &listener);
}

// The verbose error can be read only until the abort.
void Device::read_damage() {
  if (needs_repair_ || !is_stopped_) return;
  bind();
  if (ErrorInfo info{}; aclrtGetErrorVerbose.exists() &&
                        aclrtGetErrorVerbose.unchecked(index_, &info) == 0 && info.needs_repair) {
    damage_ = info;
    const size_t count =
        info.type == 1 && info.has_detail ? std::min(info.count, std::size(info.memory)) : 0;
    bad_memory_.assign(info.memory, info.memory + count);
  } else {
    read_bad_memory();
  }
}

void Device::read_bad_memory() {
  if (!aclrtGetMemUceInfo.exists()) return;
  size_t count = 0;
  bad_memory_.resize(kMostBadRanges);
  if (aclrtGetMemUceInfo.unchecked(index_, bad_memory_.data(), kMostBadRanges, &count) != 0)
    count = 0;
  bad_memory_.resize(std::min(count, kMostBadRanges));
}

std::vector<driver::MemoryRange> Device::bad_memory() {
  const std::lock_guard lock(damage_mutex_);
  read_damage();
  std::vector<driver::MemoryRange> ranges;
  for (const UceInfo& info : bad_memory_) ranges.push_back({info.address, info.length});
  return ranges;
}

void Device::abort(const Error& reason) {
  {
    // The abort suspends them all, and resuming one would take all its ranks.
    const std::lock_guard lock(listeners_mutex_);
    for (ErrorListener* listener : error_listeners_) listener->fail(reason);
  }
  const std::lock_guard lock(damage_mutex_);
  bind();
  read_damage();
  expect_abort();
  {
    const std::unique_lock walking(communicator_list_mutex(), kListTimeout);
    ++aborts_;
    aclrtDeviceTaskAbort(index_, kAbortMilliseconds);
  }
  // A task may have failed since the last look. If a card no longer tells, its next task fails.
  if (!damage_ && bad_memory_.empty()) {
    read_bad_memory();
    if (!bad_memory_.empty()) {
      fault().set(
          framework_error(Code::kAcl, "On npu:", torch_index_, ": UCE ERROR. The card reported ",
                          "damaged memory when its work was aborted."),
          this);
    }
  }
  is_stopped_ = needs_repair_ = damage_ || !bad_memory_.empty();
  if (!needs_repair_) free_unfreed();
}

void Device::repair() {
  const std::lock_guard lock(damage_mutex_);
  if (is_stopped_ && !needs_repair_) {
    throw framework_error(Code::kUnavailable, "The work of npu:", torch_index_,
                          " must be aborted before it is repaired.");
  }
  bind();
  if (damage_) {
    aclrtRepairError(index_, &*damage_);
  } else if (!bad_memory_.empty()) {
    aclrtMemUceRepair(index_, bad_memory_.data(), bad_memory_.size());
  }
  damage_.reset();
  bad_memory_.clear();
  needs_repair_ = is_stopped_ = false;
  fault().retire(this);
  free_unfreed();
}

bool is_installed(const Symbol& test) try { return test.exists(); } catch (const Error&) {
  return false;
}

driver::TestResult test_result(const Symbol& test, int code) {
  if (code == 574007) {
    throw framework_error(Code::kAcl, test.name(), " failed with CANN error ", code,
                          ": the card's voltage was not restored. Take the card out of service.");
  }
  if (code == 0) return driver::TestResult::kPassed;
  if (code == 574006 || code == 574008 || code == 574009) return driver::TestResult::kFaulty;
  // Not kNotRun, which callers take to mean that there is no such test.
  throw framework_error(Code::kNotSupported, test.name(), " could not run: CANN error ", code, ".");
}

driver::TestResult Device::test_cores(driver::MemoryRange workspace) {
  bind();
  if (is_installed(AmlAicoreDetectOnline)) {
    const CoreTest test{.workspace = workspace.data, .bytes = workspace.bytes};
    return test_result(AmlAicoreDetectOnline, AmlAicoreDetectOnline.unchecked(index_, &test));
  }
  if (!is_installed(StressDetect)) return driver::TestResult::kNotRun;
  return test_result(StressDetect, StressDetect.unchecked(index_, workspace.data, workspace.bytes));
}

}  // namespace npu::cann
