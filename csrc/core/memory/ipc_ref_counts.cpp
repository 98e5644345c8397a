#include "core/memory/ipc_ref_counts.h"

#include <atomic>

#include "util/error.h"

namespace npu {
namespace {

constexpr const char* kRefCountsLabel = "torch_npu-ledger-1";  // Ends with the layout's version.
constexpr uint32_t kRefCountSlots = 1 << 20;

}  // namespace

struct IpcRefCounts::Slot {
  std::atomic<uint64_t> serial;  // Zero while the slot is free.
  std::atomic<uint64_t> unreceived;
};

IpcRefCounts::IpcRefCounts()
    : file_(create_memory_file(kRefCountsLabel, kRefCountSlots * sizeof(Slot))),
      address_(address_of(file_)),
      mapping_(Mapping::of(file_, Mapping::kReadWrite)) {}

IpcRefCounts::IpcRefCounts(const FileAddress& address)
    : file_(open_shared_file(address, kRefCountsLabel)),
      address_(address),
      mapping_(Mapping::of(file_, Mapping::kReadWrite)) {}

IpcRefCounts::Slot& IpcRefCounts::slot_of(Entry entry) const {
  if (entry.slot >= mapping_->size() / sizeof(Slot)) {
    throw framework_error(Code::kValue, "The handle of a shared tensor is damaged.");
  }
  return reinterpret_cast<Slot*>(mapping_->data())[entry.slot];
}

IpcRefCounts::Entry IpcRefCounts::open() {
  if (free_slots_.empty()) {
    if (slots_used_ == kRefCountSlots) {
      throw framework_error(Code::kUnavailable, "This process shares ", kRefCountSlots,
                            " tensors already. Have the receivers delete some.");
    }
    free_slots_.push_back(slots_used_++);
  }
  const Entry entry{free_slots_.back(), ++serial_};
  free_slots_.pop_back();
  slot_of(entry).serial = entry.serial;
  return entry;
}

bool IpcRefCounts::try_close(Entry entry) {
  Slot& slot = slot_of(entry);
  if (slot.unreceived > 0 || !try_lock_byte(file_, entry.slot, ByteLock::kExclusive)) return false;
  // The last holder may have passed the memory on just before it let go.
  const bool is_unused = slot.unreceived == 0;
  if (is_unused) {
    slot.serial = 0;
    free_slots_.push_back(entry.slot);
  }
  unlock_byte(file_, entry.slot);
  return is_unused;
}

void IpcRefCounts::count_sent(Entry entry) {
  ++slot_of(entry).unreceived;
}

bool IpcRefCounts::hold(Entry entry) {
  const Slot& slot = slot_of(entry);
  // The owner has the lock for an instant, unless it is stopped or the entry is being closed.
  if (!wait_to_lock_byte(file_, entry.slot, ByteLock::kShared)) return false;
  ++holds_[entry.slot];
  if (slot.serial == entry.serial) return true;
  release(entry);
  return false;
}

void IpcRefCounts::count_received(Entry entry) {
  // One message may be unpickled several times.
  std::atomic<uint64_t>& unreceived = slot_of(entry).unreceived;
  for (uint64_t count = unreceived; count > 0;) {
    if (unreceived.compare_exchange_weak(count, count - 1)) break;
  }
}

void IpcRefCounts::release(Entry entry) {
  if (--holds_[entry.slot] > 0) return;
  holds_.erase(entry.slot);
  unlock_byte(file_, entry.slot);
}

}  // namespace npu
