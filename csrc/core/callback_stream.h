// The streams on which PyTorch runs the callbacks of futures, such as DDP's communication hooks.
//
// PyTorch orders such a stream after the future alone, and protects only the future's value. But
// the callback's author never chose a second stream, and uses the caller's other tensors too.
#pragma once

#include "core/runtime/stream.h"

namespace npu {

// One that runs after what the current stream has now.
c10::Stream callback_stream(DeviceIndex device);

// For a thread whose current stream this has become. On a callback stream, the operands of its
// operators are not reused until that stream is done with them.
void follow_callback_stream(c10::Stream current);

}  // namespace npu
