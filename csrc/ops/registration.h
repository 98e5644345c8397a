// Operators are registered at run time, once the driver is known, and stay for good.
#pragma once

#include <torch/library.h>

#include "driver/operator_controls.h"

namespace npu::ops {

inline torch::Library& open_library(const char* name_space,
                                    c10::DispatchKey key = c10::DispatchKey::PrivateUse1) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

// Copies between two tensors of one device, with broadcasting and conversion.
using DeviceCopy = void (*)(const at::Tensor& destination, const at::Tensor& source);

// For every driver.
void register_factories();
void register_views();
void register_copy(DeviceCopy device_copy);
void register_recurrent_cells();
void register_sync_batch_norm();
void register_refusals(bool has_sparse = false);
void register_autocast();

// The rest of ATen on the host driver. The fallback is needed from the start, since a factory may
// be the first use of a device; the others, with the host's part of the copy, can wait for that.
void register_host_fallback();
void register_host_operators();
driver::OperatorControls& host_controls();

}  // namespace npu::ops
