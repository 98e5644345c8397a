#pragma once

#include <cstddef>

namespace npu::host {

// As memcpy, for one part of an operation that touches `footprint` bytes over all local ranks.
// When those cannot stay in the cache anyway, stores bypass it, which saves reading the
// destination first. memcpy cannot know that from the size of one part.
void copy_part(void* destination, const void* source, size_t bytes, size_t footprint);

}  // namespace npu::host
