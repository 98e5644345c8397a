#pragma once

#include <c10/core/TensorImpl.h>

namespace npu {

// Keeps the leading bytes. FSDP frees and restores parameters this way.
void resize_storage(c10::StorageImpl& storage, size_t bytes);

// Throws if the storage was resized to less than the tensor covers.
void check_has_memory(const c10::TensorImpl& tensor);

// Gives a lazy clone its own memory, on its own device.
void prepare_for_writing(const c10::Storage& storage);

}  // namespace npu
