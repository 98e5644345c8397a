#include "core/storage.h"

#include "core/allocator.h"
#include "core/errors.h"

namespace npu {

void resize_storage(c10::StorageImpl& storage, size_t bytes) {
  if (!storage.resizable()) {
    raise(framework_error(Code::kValue, "Trying to resize storage that is not resizable."));
  }
  const c10::Stream stream = current_stream(storage.device().index());
  c10::DataPtr resized = allocator().allocate(bytes, stream);
  if (const size_t kept = std::min(bytes, storage.nbytes()); kept > 0 && storage.data()) {
    driver_stream(stream).copy(resized.get(), storage.data(), kept,
                               driver::CopyKind::kDeviceToDevice);
    allocator().recordStream(storage.data_ptr(), stream);
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

}  // namespace npu
