#include "core/undo_log.h"

#include <ATen/EmptyTensor.h>

#include <ranges>

#include "core/device.h"
#include "core/storage.h"

namespace npu {

void UndoLog::save(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return;
  check_has_memory(*tensor.unsafeGetTensorImpl());
  const c10::Storage& storage = tensor.storage();
  const size_t item = tensor.itemsize(), offset = tensor.storage_offset() * item;
  const size_t size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), item);
  const auto key = std::tuple(storage.unsafeGetStorageImpl(), storage.data(), offset, size);
  const std::lock_guard lock(mutex_);
  if (saved_.contains(key)) return;
  std::vector<std::byte> bytes(size);
  open_device(tensor.device().index())
      .copy(bytes.data(), tensor.const_data_ptr(), size, driver::CopyKind::kDeviceToHost);
  entries_.push_back({storage.getWeakStorageImpl(), storage.data(), offset, std::move(bytes)});
  saved_.insert(key);
}

void UndoLog::restore() {
  std::unique_lock lock(mutex_);
  const std::vector<Entry> entries = std::exchange(entries_, {});
  saved_.clear();
  lock.unlock();
  // Where entries overlap, the oldest is right.
  for (const auto& [weak, base, offset, bytes] : entries | std::views::reverse) {
    const auto storage = weak.lock();
    if (!storage || storage->data() != base || storage->nbytes() < offset + bytes.size()) continue;
    open_device(storage->device().index())
        .copy(static_cast<std::byte*>(const_cast<void*>(base)) + offset, bytes.data(), bytes.size(),
              driver::CopyKind::kHostToDevice);
  }
}

}  // namespace npu
