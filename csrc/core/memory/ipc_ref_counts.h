// Tells the owner of shared memory when nobody else needs it any more.
//
// A ref-count file is a memory file with a slot for each allocation that its owner has shared. The
// slot counts the messages that nobody has received yet, and a receiver locks the slot's byte of
// the file. The kernel drops that lock when the receiver dies, so a crash leaks nothing. Not
// thread-safe.
#pragma once

#include <vector>

#include "util/shared_file.h"

namespace npu {

class IpcRefCounts {
 public:
  struct Entry {
    uint32_t slot;
    uint64_t serial;  // Tells this entry from others that have had the slot.
  };

  // A new one, which this process owns.
  IpcRefCounts();
  // Somebody's, to receive from.
  explicit IpcRefCounts(const FileAddress& address);

  const FileAddress& address() const { return address_; }

  // For the owner. An entry cannot be closed while it is held or a message is on its way.
  Entry open();
  bool try_close(Entry entry);

  // For the owner, and for a holder that passes the memory on.
  void count_sent(Entry entry);

  // For receivers. Holding fails if the entry has been closed.
  bool hold(Entry entry);
  void count_received(Entry entry);
  void release(Entry entry);

 private:
  struct Slot;
  Slot& slot_of(Entry entry) const;

  const Fd file_;
  const FileAddress address_;
  const std::shared_ptr<const Mapping> mapping_;
  std::map<uint32_t, int> holds_;  // By slot, because a file's locks do not nest.
  std::vector<uint32_t> free_slots_;
  uint32_t slots_used_ = 0;
  uint64_t serial_ = 0;
};

}  // namespace npu
