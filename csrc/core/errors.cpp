#include "core/errors.h"

#include <c10/util/Exception.h>

namespace npu {

void raise(const Error& error) {
  const bool is_bad_call = error.code() <= Code::kPointer || error.code() == Code::kNotSupported;
  if (error.module() == Module::kDist && !is_bad_call) {
    C10_THROW_ERROR(DistBackendError, error.what());
  }
  if (error.code() == Code::kMemory) C10_THROW_ERROR(OutOfMemoryError, error.what());
  if (error.code() == Code::kNotSupported) C10_THROW_ERROR(NotImplementedError, error.what());
  C10_THROW_ERROR(Error, error.what());
}

}  // namespace npu
