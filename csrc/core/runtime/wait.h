// The one way to block a caller: in slices, without the GIL, answering signals.
#pragma once

#include <c10/util/FunctionRef.h>

#include "driver/api/runtime.h"

namespace npu {

// Supplied by the Python bindings. A C++ program needs none.
struct Interpreter {
  // Drops the interpreter's lock if this thread holds it, and returns what `resume` needs.
  void* (*suspend)();
  void (*resume)(void* state);
  // Runs pending signal handlers, and throws what they raise.
  void (*handle_signals)();
};

void set_interpreter(const Interpreter& hooks);

// Calls `attempt` until it returns true. It may block for the slice that it is given, and throws
// to give up. Waits for queued work end at the deadline that the work was given.
void wait_until(c10::function_ref<bool(driver::Timeout slice)> attempt);

// As wait_until, for a condition that cannot be slept on.
void poll_until(c10::function_ref<bool()> condition);

// Whether some thread is in one of these waits, and how long all of them have taken.
bool is_blocked();
driver::Timeout blocked_time();
void add_blocked_time(driver::Timeout time);

// How many waits a signal has ended. Nobody should wait again for work older than the last.
uint64_t interruption_count();

}  // namespace npu
