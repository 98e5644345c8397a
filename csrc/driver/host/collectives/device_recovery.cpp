// Memory errors on the host driver, and a card's way back: read the error, abort, repair.
#include <cstring>

#include "driver/host/collectives/group.h"

namespace npu::host {

void Device::lose_memory(driver::MemoryRange range) {
  const std::lock_guard lock(recovery_mutex_);
  bad_memory_.push_back(range);
  needs_abort_ = true;
  fault().set(
      framework_error(Code::kAcl, "UCE ERROR. Device ", physical_id_, " has lost ", range.bytes,
                      " bytes at ", range.data, " to an uncorrectable memory error."),
      this);
  // NaN in every floating-point type.
  std::memset(range.data, 0xff, range.bytes);
}

void Device::add_error_listener(std::weak_ptr<Group> group) {
  const std::lock_guard lock(recovery_mutex_);
  std::erase_if(error_listeners_, [](const auto& listener) { return listener.expired(); });
  error_listeners_.push_back(std::move(group));
}

std::vector<driver::MemoryRange> Device::bad_memory() {
  const std::lock_guard lock(recovery_mutex_);
  return bad_memory_;
}

// Only an operation of a group can hold up a stream of this driver for long.
void Device::abort(const Error& reason) {
  const std::lock_guard lock(recovery_mutex_);
  for (const auto& listener : error_listeners_) {
    const auto group = listener.lock();
    if (group && !group->is_closed()) group->fail(reason);
  }
  needs_abort_ = false;
}

void Device::repair() {
  const std::lock_guard lock(recovery_mutex_);
  if (needs_abort_) {
    throw framework_error(Code::kUnavailable, "The work of device ", physical_id_,
                          " must be aborted before it is repaired.");
  }
  bad_memory_.clear();
  fault().retire(this);
}

}  // namespace npu::host
