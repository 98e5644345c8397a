// Host memory for copies that do not block, cached by PyTorch's own host allocator.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

namespace npu {

c10::Allocator& pinned_allocator();
bool is_pinned(const void* data);
// Keeps a pinned block from being reused until the stream is done with it. False if the memory is
// neither the start of such a block nor registered.
bool record_pinned_use(const c10::Storage& storage, c10::Stream stream);

// Once, after set_driver().
void register_pinned_allocator();

}  // namespace npu
