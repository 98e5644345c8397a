#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "core/memory.h"

namespace fake {

struct Whereabouts {
  int pid;
  int fd;
  u64 offset;
};

// A zeroed T that other processes can open.
template <class T>
class Shared {
 public:
  Shared() : backing_(-1, sizeof(T)), where_{getpid(), backing_.fd, backing_.offset} {}
  explicit Shared(Whereabouts where)
      : backing_(where.pid, where.fd, where.offset, sizeof(T)), where_(where) {}
  ~Shared() { munmap(data_, sizeof(T)); }

  T* operator->() const { return static_cast<T*>(data_); }
  Whereabouts where() const { return where_; }

 private:
  void* map() {
    void* data =
        mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED, backing_.fd, backing_.offset);
    if (data == MAP_FAILED) fail(kOutOfMemory, "mmap: %m");
    return data;
  }

  Backing backing_;
  Whereabouts where_;
  void* data_ = map();
};

}  // namespace fake
