#include "core/errors.h"

#include <c10/util/Exception.h>

namespace npu {

namespace {

std::atomic<Error (*)(const Error&)> failure_explainer{[](const Error& error) { return error; }};

}  // namespace

void set_failure_explainer(Error (*explain)(const Error&)) {
  failure_explainer = explain;
}

void raise(const Error& error) {
  const bool is_bad_call = error.code() <= Code::kPointer || error.code() == Code::kNotSupported;
  if (error.module() == Module::kDist && !is_bad_call) {
    C10_THROW_ERROR(DistBackendError, failure_explainer.load()(error).what());
  }
  if (error.code() == Code::kMemory) C10_THROW_ERROR(OutOfMemoryError, error.what());
  if (error.code() == Code::kNotSupported) C10_THROW_ERROR(NotImplementedError, error.what());
  C10_THROW_ERROR(Error, error.what());
}

}  // namespace npu
