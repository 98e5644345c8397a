// PyTorch's element types, as a driver knows them.
#pragma once

#include <c10/core/ScalarType.h>

#include "driver/api/operation.h"

namespace npu::hccl {

const driver::DType& dtype_of(c10::ScalarType type);

}  // namespace npu::hccl
