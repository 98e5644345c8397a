#include "util/shared_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <thread>

namespace npu {
namespace {

uint64_t node_number() {
  return std::hash<std::string>()(node_identity());
}

uint64_t inode_of(const Fd& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw system_error("inspect shared memory");
  return status.st_ino;
}

struct flock lock_on(uint64_t byte, int type) {
  struct flock lock{};
  lock.l_type = static_cast<short>(type);
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(byte);
  lock.l_len = 1;
  return lock;
}

}  // namespace

FileAddress address_of(const Fd& file) {
  return {node_number(), inode_of(file), getpid(), file.get()};
}

Fd open_shared_file(const FileAddress& address, const char* label) {
  if (address.node != node_number()) {
    throw framework_error(Code::kNotSupported,
                          "NPU tensors and events are shared only within one machine, container "
                          "and user, and this one comes from another. Send a copy on the CPU.");
  }
  const Error gone =
      framework_error(Code::kNotFound, "Process ", address.process,
                      ", which shared this tensor or event, has exited or has deleted the event. "
                      "The sender must wait until it has been received.");
  // O_PATH pins the file without opening it, in case the number now means a pipe or a device.
  const std::string theirs = concat("/proc/", address.process, "/fd/", address.descriptor);
  const int number = open(theirs.c_str(), O_PATH | O_CLOEXEC);
  if (number < 0 && (errno == ENOENT || errno == ESRCH)) throw gone;
  const Fd pinned(number, "reach the memory that another process has shared");
  const std::string ours = concat("/proc/self/fd/", pinned.get());
  std::error_code ignored;
  if (std::filesystem::read_symlink(ours, ignored) != concat("/memfd:", label, " (deleted)") ||
      inode_of(pinned) != address.inode) {
    throw gone;
  }
  return {open(ours.c_str(), O_RDWR | O_CLOEXEC), "open memory that another process has shared"};
}

bool try_lock_byte(const Fd& file, uint64_t byte, ByteLock kind) {
  struct flock lock = lock_on(byte, kind == ByteLock::kShared ? F_RDLCK : F_WRLCK);
  return fcntl(file.get(), F_OFD_SETLK, &lock) == 0;
}

bool wait_to_lock_byte(const Fd& file, uint64_t byte, ByteLock kind) {
  for (int attempt = 0; attempt < 1000; ++attempt) {
    if (try_lock_byte(file, byte, kind)) return true;
    if (errno != EAGAIN && errno != EACCES) throw system_error("lock shared memory");
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

void unlock_byte(const Fd& file, uint64_t byte) {
  struct flock lock = lock_on(byte, F_UNLCK);
  fcntl(file.get(), F_OFD_SETLK, &lock);
}

bool is_locked_by_another(const Fd& file, uint64_t byte) {
  struct flock lock = lock_on(byte, F_WRLCK);
  return fcntl(file.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace npu
