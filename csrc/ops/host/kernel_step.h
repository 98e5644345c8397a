// A host kernel as a step of a graph: the operator, with CPU views of its arguments made once.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "core/graph/capture.h"

namespace npu::ops {

// Adds the call to the capture. `run` runs it as if there were none, which gives it its results.
void capture_kernel(Capture& capture, DeviceIndex device, const c10::OperatorHandle& op,
                    torch::jit::Stack& stack, c10::function_ref<void()> run);

}  // namespace npu::ops
