#include "core/memory/storage.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include "core/memory/allocator.h"
#include "core/runtime/errors.h"
#include "core/runtime/stream_capture.h"

namespace npu {

void resize_storage(c10::StorageImpl& storage, size_t bytes) {
  if (!storage.resizable()) {
    raise(framework_error(Code::kValue, "Trying to resize storage that is not resizable."));
  }
  const c10::Stream stream = current_stream(storage.device().index());
  c10::DataPtr resized = allocator().allocate(bytes, stream);
  if (const size_t kept = std::min(bytes, storage.nbytes()); kept > 0 && storage.data()) {
    // Its memory is about to be freed, and each replay would copy from there.
    if (const auto capture = StreamCapture::of(stream);
        capture && !capture->has_allocated(storage.data())) {
      capture->refuse("Resizing the storage of an older tensor");
    }
    if (sanitizer::checks_this_thread()) {
      const sanitizer::Operand operands[] = {
          {Extent::of_bytes(storage.data(), kept), false, "the old memory"},
          {Extent::of_bytes(resized.get(), kept), true, "the new memory"}};
      check_races({"Resizing a storage", stream, current_call_stack()}, operands);
    }
    enqueue_copy(stream, resized.get(), storage.data(), kept, driver::CopyKind::kDeviceToDevice);
    allocator().recordStream(storage.data_ptr(), stream);
  }
  storage.clear_materializer();  // A lazy clone now has memory of its own.
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

void check_has_memory(const c10::TensorImpl& tensor) {
  if (tensor.numel() == 0) return;
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  const size_t present = tensor.storage().data() == nullptr ? 0 : tensor.storage().nbytes();
  if (needed <= present) return;
  raise(ops_error(Code::kPointer, "A tensor of size ", tensor.sizes(), " needs ", needed,
                  " bytes, but its storage has ", present, ". The storage was freed or shrunk, ",
                  "as FSDP does with the parameters of a module until it is unsharded."));
}

void prepare_for_writing(const c10::Storage& storage) {
  if (!storage.unsafeGetStorageImpl()->has_materializer()) return;
  const c10::DeviceGuard guard(storage.device());
  storage.mutable_data();
}

}  // namespace npu
