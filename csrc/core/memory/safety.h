// Memory whose contents are in doubt: after a recovery, until it is overwritten, and while a
// capture has changed it only to restore it at its end. Operators, copies and collectives report
// what they read and overwrite while Allocator::has_unsafe_memory(). In a capture, that is kept for
// the replays.
#pragma once

#include "core/check/extent.h"

namespace npu {

// Before the tensor is read. `reader` names the operation.
void refuse_unsafe(const at::Tensor& tensor, std::string_view reader);
// Before it is overwritten.
void mark_safe(const at::Tensor& tensor);
// Throws what those two would outside a capture, and changes nothing.
void check_access(const Extent& extent, Access access, std::string_view reader);

// About recoveries only. True of a tensor on any other kind of device.
bool is_safe(const at::Tensor& tensor);
void mark_storage_safe(const at::Tensor& tensor);

}  // namespace npu
