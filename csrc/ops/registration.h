// Operators are registered at run time, once the driver is known, and stay for good.
#pragma once

#include <torch/library.h>

#include <map>
#include <span>

#include "driver/api/operator_controls.h"

namespace npu::ops {

inline torch::Library& open_library(const char* name_space,
                                    c10::DispatchKey key = c10::DispatchKey::PrivateUse1) {
  return *new torch::Library(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

// As Library::impl, which would spend most of its time parsing the name.
void register_kernel(const c10::OperatorName& name, c10::DispatchKey key,
                     const c10::KernelFunction& kernel);
// A fallback never sees an operator that has a composite kernel, so these are named one by one.
std::vector<c10::OperatorHandle> composite_operators();

// Whether a copy from one to the other is one of plain bytes.
bool has_same_bytes(const at::Tensor& a, const at::Tensor& b);
// Copies between two tensors of one device, with broadcasting and conversion.
using DeviceCopy = void (*)(const at::Tensor& destination, const at::Tensor& source);

// For every driver.
void register_factories();
void register_views();
// Calls the five below. They can wait for the first use of a device.
void register_common_operators(DeviceCopy device_copy, bool has_sparse);
void register_copy(DeviceCopy device_copy);
void register_recurrent_cells();
void register_sync_batch_norm();
void register_refusals(bool has_sparse);
void register_autocast();
// When the sanitizer starts.
void register_pinned_checks();

// The rest of ATen on the host driver. The fallback is needed from the start, since a factory may
// be the first use of a device; the others can wait for that.
void register_host_fallback();
void register_host_operators();
driver::OperatorControls& host_controls();

// The same on the cann driver.
void register_cann_fallback();
void register_cann_operators();
// Every overload that has a kernel on a card, sorted.
std::vector<std::string> native_operators();
// Reports a call as the cann driver would if it sent it to the CPU. It needs no card.
void dry_run_on_cann(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
bool has_native_kernel(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
// How often each operator has been reported.
std::map<std::string, int64_t> cpu_fallback_counts();
void allow_hf32(bool in_products, bool in_convolutions);

}  // namespace npu::ops
