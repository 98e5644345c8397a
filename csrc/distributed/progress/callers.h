// Tells the calls that a rank's training waits for from those made in the background, such as by a
// thread that listens for commands or writes a checkpoint. Safe to use from any thread; no locks.
//
// The foreground is the main thread, autograd's threads, the thread that leads, and whatever shares
// its stream. The main thread leads whenever it calls. Since some frameworks train on another one,
// that takes the lead with a call on the default stream, or with the process's first call. A
// receive gives it no lead.
#pragma once

#include <c10/core/Stream.h>

#include "driver/api/communicator.h"

namespace npu::hccl {

struct alignas(8) Caller {
  int32_t thread = 0;  // 0 for the main thread and autograd's.
  int32_t stream = 0;  // 0 for the default stream.
};

// This thread, as it makes an operation or waits for one on `stream`.
Caller making(driver::Kind kind, c10::Stream stream);
Caller awaiting(c10::Stream stream);
// The answer may change, as the lead does.
bool is_background(Caller caller);

// Called around each wait of core/runtime/wait.h. Those in the background are taken out of
// blocked_time().
void begin_thread_wait();
void end_thread_wait();
bool is_foreground_blocked();

}  // namespace npu::hccl
