#include "core/runtime/errors.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>

namespace npu {

namespace {

std::atomic<Error (*)(const Error&)> failure_explainer{[](const Error& error) { return error; }};
thread_local bool is_explaining_later = false;

void run_explaining(bool later, c10::function_ref<void()> function) {
  const auto restore = c10::make_scope_exit(
      [before = std::exchange(is_explaining_later, later)] { is_explaining_later = before; });
  function();
}

}  // namespace

void set_failure_explainer(Error (*explain)(const Error&)) {
  failure_explainer = explain;
}

void explain_failures_after(c10::function_ref<void()> function) {
  with_torch_errors([&] { run_explaining(/*later=*/true, function); });
}

void explain_failures_at_once(c10::function_ref<void()> function) {
  run_explaining(/*later=*/false, function);
}

void raise(const Error& error) {
  const bool is_bad_call = error.code() <= Code::kPointer || error.code() == Code::kNotSupported;
  if (error.module() == Module::kDist && !is_bad_call) {
    if (is_explaining_later) throw error;
    C10_THROW_ERROR(DistBackendError, failure_explainer.load()(error).what());
  }
  if (error.code() == Code::kMemory) C10_THROW_ERROR(OutOfMemoryError, error.what());
  if (error.code() == Code::kNotSupported) C10_THROW_ERROR(NotImplementedError, error.what());
  C10_THROW_ERROR(Error, error.what());
}

}  // namespace npu
