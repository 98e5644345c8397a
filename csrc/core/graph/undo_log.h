// Device memory as it was before a capture ran kernels on it.
#pragma once

#include <ATen/core/Tensor.h>

#include <set>

#include "core/check/extent.h"

namespace npu {

class UndoLog {
 public:
  // No queued work may be writing the tensor. The log does not keep it alive.
  void save(const at::Tensor& tensor);
  // Leaves out memory that its storage has given up since.
  void restore();
  // Whether that would write between the extent's ends.
  bool covers(const Extent& extent);

 private:
  struct Entry {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    const void* base;  // The storage's data at the time.
    size_t offset;
    std::vector<std::byte> bytes;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;
  std::set<std::tuple<const c10::StorageImpl*, const void*, size_t, size_t>> saved_;
};

}  // namespace npu
