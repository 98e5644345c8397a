// Found before PyTorch's header of this name, which declares every operator and slows down every
// unit. c10d's headers include it, but need only this much. Our own sources include
// <ATen/ops/NAME.h> for each operator that they call.
#pragma once

#include <ATen/Context.h>
#include <ATen/DeviceGuard.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
