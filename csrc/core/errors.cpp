#include "core/errors.h"

#include <c10/util/Exception.h>

namespace npu {

void raise(const Error& error) {
  if (error.module() == Module::kDist) C10_THROW_ERROR(DistBackendError, error.what());
  if (error.code() == Code::kMemory) C10_THROW_ERROR(OutOfMemoryError, error.what());
  if (error.code() == Code::kNotSupported) C10_THROW_ERROR(NotImplementedError, error.what());
  C10_THROW_ERROR(Error, error.what());
}

}  // namespace npu
