#include "util/os.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <set>

#include "util/error.h"
#include "util/settings.h"

namespace npu {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr int kPlaceholder = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Owned {
  std::mutex mutex;
  std::set<int> descriptors;
  std::map<void*, size_t> mappings;
  std::map<int, uint64_t> foreign_sockets;
};

Owned& owned();

void disown_in_child() {
  for (int descriptor : owned().descriptors) close(descriptor);
  owned().descriptors.clear();
  // Their owner may have closed them since, and may yet, so each number stays in use.
  const int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (auto [socket, inode] : owned().foreign_sockets) {
    struct stat status{};
    if (fstat(socket, &status) == 0 && S_ISSOCK(status.st_mode) && status.st_ino == inode)
      dup3(nothing, socket, O_CLOEXEC);
  }
  close(nothing);
  // The ranges stay reserved, so the child's own allocations never pass for device memory.
  for (auto [data, size] : owned().mappings) {
    mmap(data, size, PROT_NONE, kPlaceholder | MAP_FIXED, -1, 0);
  }
  owned().mutex.unlock();
}

Owned& owned() {
  static Owned* const instance = [] {
    pthread_atfork([] { owned().mutex.lock(); }, [] { owned().mutex.unlock(); }, disown_in_child);
    return new Owned;  // Never destroyed: stream threads may outlive main().
  }();
  return *instance;
}

// Aligned so that the kernel can back the range with huge pages.
std::byte* reserve_aligned(size_t size) {
  void* start = mmap(nullptr, size + kHugePage, PROT_NONE, kPlaceholder, -1, 0);
  if (start == MAP_FAILED) {
    throw system_error(
        concat("reserve ", size >> 20,
               " MiB of addresses (lower TORCH_NPU_HOST_MEMORY or raise ulimit -v)"));
  }
  const auto address = reinterpret_cast<uintptr_t>(start);
  const size_t lead = round_up(address, kHugePage) - address;
  std::byte* aligned = static_cast<std::byte*>(start) + lead;
  if (lead > 0) munmap(start, lead);
  munmap(aligned + size, kHugePage - lead);
  return aligned;
}

uint64_t inode_of(const char* path) {
  struct stat status{};
  return stat(path, &status) == 0 ? status.st_ino : 0;
}

}  // namespace

Fd::Fd(int number, const char* action) : number_(number) {
  if (number < 0) throw system_error(action);
  std::lock_guard lock(owned().mutex);
  owned().descriptors.insert(number);
}

Fd::~Fd() {
  if (number_ < 0) return;
  std::lock_guard lock(owned().mutex);
  if (owned().descriptors.erase(number_) > 0) close(number_);
}

Fd create_memory_file(const char* label, size_t bytes) {
  Fd file(memfd_create(label, MFD_CLOEXEC), "create shared memory");
  if (fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(file.get(), static_cast<off_t>(round_up(bytes, getpagesize()))) != 0) {
    throw system_error("size shared memory");
  }
  return file;
}

std::shared_ptr<const Mapping> Mapping::of(const Fd& file, Access access) {
  static std::mutex mutex;
  // Each file system numbers its own inodes, so a board and a device can have one number.
  static auto& by_file = *new std::map<std::pair<dev_t, ino_t>, std::weak_ptr<const Mapping>>;
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw system_error("inspect shared memory");
  std::lock_guard lock(mutex);
  std::erase_if(by_file, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<const Mapping> mapping = by_file[{status.st_dev, status.st_ino}].lock();
  if (!mapping) {
    mapping.reset(new Mapping(file, status.st_size, access));
    by_file[{status.st_dev, status.st_ino}] = mapping;
  }
  return mapping;
}

std::unique_ptr<const Mapping> Mapping::of_part(const Fd& file, size_t offset, size_t size) {
  return std::unique_ptr<const Mapping>(
      new Mapping(file, round_up(size, getpagesize()), kReadWrite, offset));
}

Mapping::Mapping(const Fd& file, size_t size, Access access, size_t offset)
    : data_(reserve_aligned(size)), size_(size) {
  const int protection = access == kReadWrite ? PROT_READ | PROT_WRITE : PROT_READ;
  std::lock_guard lock(owned().mutex);
  if (mmap(data_, size_, protection, MAP_SHARED | MAP_FIXED, file.get(),
           static_cast<off_t>(offset)) == MAP_FAILED) {
    const Error error = system_error("map shared memory");
    munmap(data_, size_);
    throw error;
  }
  // A core dump would fault in the whole sparse file.
  madvise(data_, size_, MADV_DONTDUMP);
  owned().mappings.emplace(data_, size_);
}

Mapping::~Mapping() {
  std::lock_guard lock(owned().mutex);
  owned().mappings.erase(data_);
  munmap(data_, size_);
}

std::string host_name() {
  char name[256] = {};
  gethostname(name, sizeof(name) - 1);
  return name;
}

std::string loopback_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return concat(boot, "/", inode_of("/proc/self/ns/net"), "/");
}

std::string node_identity() {
  return concat(loopback_identity(), host_name(), "/", inode_of("/proc/self/ns/pid"), "/",
                geteuid(), "/", settings::text("TORCH_NPU_NODE_ID").value_or(""));
}

std::map<int, uint64_t> open_sockets() {
  std::map<int, uint64_t> sockets;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int number = std::atoi(entry.path().filename().c_str());
    struct stat status{};
    if (fstat(number, &status) == 0 && S_ISSOCK(status.st_mode))
      sockets.emplace(number, status.st_ino);
  }
  return sockets;
}

void keep_from_children(int socket, uint64_t inode) {
  std::lock_guard lock(owned().mutex);
  owned().foreign_sockets[socket] = inode;
}

}  // namespace npu
