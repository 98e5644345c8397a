// Memory files that another process opens by itself, and locks that die with their holder.
//
// The opener goes through /proc, where the kernel admits only processes of the same user. So the
// owner needs no thread and no socket, and does not take part.
#pragma once

#include <compare>
#include <cstring>
#include <string_view>

#include "util/error.h"
#include "util/os.h"

namespace npu {

struct FileAddress {
  uint64_t node;
  uint64_t inode;  // Proves that the two numbers below have not been reused.
  int32_t process;
  int32_t descriptor;

  auto operator<=>(const FileAddress&) const = default;
};

// Valid while the descriptor is open.
FileAddress address_of(const Fd& file);
// Opens nothing but a memory file that was created with this label.
Fd open_shared_file(const FileAddress& address, const char* label);

// A lock belongs to one opening of the file, and a second lock on a byte replaces the first.
enum class ByteLock { kShared, kExclusive };
bool try_lock_byte(const Fd& file, uint64_t byte, ByteLock kind);
// As above, but tries for a second.
bool wait_to_lock_byte(const Fd& file, uint64_t byte, ByteLock kind);
void unlock_byte(const Fd& file, uint64_t byte);
bool is_locked_by_another(const Fd& file, uint64_t byte);

// A plain structure as a handle, for a process of this machine.
template <typename Plain>
std::string to_handle(const Plain& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

template <typename Plain>
Plain from_handle(std::string_view handle) {
  Plain value;
  if (handle.size() != sizeof(value)) {
    throw framework_error(Code::kValue, "Expected a handle of ", sizeof(value),
                          " bytes from the same driver and version of torch_npu, but got ",
                          handle.size(), " bytes.");
  }
  std::memcpy(&value, handle.data(), sizeof(value));
  return value;
}

}  // namespace npu
