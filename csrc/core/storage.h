#pragma once

#include <c10/core/StorageImpl.h>

namespace npu {

// Keeps the leading bytes. FSDP frees and restores parameters this way.
void resize_storage(c10::StorageImpl& storage, size_t bytes);

}  // namespace npu
