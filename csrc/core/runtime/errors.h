// Gives our errors the exception types that PyTorch's users catch.
#pragma once

#include <c10/util/FunctionRef.h>

#include "util/error.h"

namespace npu {

// DistBackendError when a group has failed; otherwise OutOfMemoryError, NotImplementedError or
// RuntimeError, by the code. An npu::Error that is thrown as it is reaches Python as RuntimeError.
[[noreturn]] void raise(const Error& error);

// Lets the watchdog put its verdict into the error of a failed group. It may take a moment.
void set_failure_explainer(Error (*explain)(const Error&));

// For work under a lock, which `function` takes: a group's failure leaves it as a plain Error, and
// is explained and raised only then.
void explain_failures_after(c10::function_ref<void()> function);

// For the user's code that runs in the middle of such work, as a signal handler does during a wait.
void explain_failures_at_once(c10::function_ref<void()> function);

template <typename Function>
decltype(auto) with_torch_errors(Function&& function) {
  try {
    return function();
  } catch (const Error& error) {
    raise(error);
  }
}

}  // namespace npu
