// Storages that several processes of one machine see. The memory stays its sender's, who reuses it
// only when every receiver has let go of it or has died.
#pragma once

#include <c10/core/Storage.h>

#include "core/memory/ipc_ref_counts.h"
#include "core/runtime/device.h"

namespace npu {

// All that a receiver needs. It is meant to be received once.
struct SharedStorage {
  FileAddress ref_counts;
  IpcRefCounts::Entry entry;
  std::string key;  // The driver's.
  uint64_t offset;  // From the start of what the key stands for.
  uint64_t bytes;
  int64_t device;  // As the process that holds this numbers it.
};

// Waits until the work that is queued on the storage's stream and on the current one has ended.
SharedStorage share_storage(const c10::Storage& storage);
// Gives the storage that this process already has of the same memory, if there is one.
c10::Storage receive_storage(const SharedStorage& shared);
// In place of receiving a message, so that its sender need not keep the memory for it.
void decline_storage(const FileAddress& ref_counts, IpcRefCounts::Entry entry);
// Frees what receivers have let go of, and lets go of what queued work no longer uses.
void collect_shared_memory();

}  // namespace npu
