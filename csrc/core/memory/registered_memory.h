// Host memory that its owner has pinned where it lies.
#pragma once

#include <c10/core/Stream.h>

namespace npu {

// False if part of the range is registered already.
bool register_host_memory(void* start, size_t bytes);
// Waits for the copies that use the range. False if none starts there.
bool unregister_host_memory(void* start);

bool is_registered(const void* data);
// Has unregistering wait for this stream. False unless one range holds all of the bytes.
bool record_registered_use(const void* data, size_t bytes, c10::Stream stream);

}  // namespace npu
