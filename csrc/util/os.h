// Owners of file descriptors and mappings. A forked child loses both at once: it must neither
// write to its parent's device memory nor keep the parent's sockets looking alive.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "util/round_up.h"

namespace npu {

class Fd {
 public:
  Fd() = default;
  // Takes the result of a system call; throws "Could not <action>" if that failed.
  Fd(int number, const char* action);
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Fd();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

// A sparse file with no name in any file system, which vanishes with its last user.
Fd create_memory_file(const char* label, size_t bytes);

// A shared mapping of a file.
class Mapping {
 public:
  enum Access { kReadOnly, kReadWrite };

  // A file is mapped once per process, however many groups use it.
  static std::shared_ptr<const Mapping> of(const Fd& file, Access access);
  // A writable mapping of its own, of some whole pages.
  static std::unique_ptr<const Mapping> of_part(const Fd& file, size_t offset, size_t size);

  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  Mapping(const Fd& file, size_t size, Access access, size_t offset = 0);

  std::byte* data_;
  size_t size_;
};

// Inodes by descriptor.
std::map<int, uint64_t> open_sockets();
// Has a forked child lose a socket that a library owns.
void keep_from_children(int socket, uint64_t inode);

std::string host_name();
// Equal for processes that reach each other over loopback. A node's identity starts with it.
std::string loopback_identity();

// Equal for two processes exactly if they can pass each other memory and belong together: same
// kernel, container, user and TORCH_NPU_NODE_ID.
std::string node_identity();

}  // namespace npu
