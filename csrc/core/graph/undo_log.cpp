#include "core/graph/undo_log.h"

#include <ATen/EmptyTensor.h>

#include <ranges>

#include "core/memory/storage.h"
#include "core/runtime/device.h"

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

bool UndoLog::covers(const Extent& extent) {
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> owners;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [weak, base, offset, bytes] : entries_) {
      if (base == extent.base && offset < extent.end() && extent.begin < offset + bytes.size()) {
        owners.push_back(weak);
      }
    }
  }
  // Without the mutex, since taking hold of a storage may need the GIL.
  return std::ranges::any_of(owners, [&](const auto& weak) {
    const auto storage = weak.lock();
    return storage && storage->data() == extent.base;
  });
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
