// Graphs on a card. Kernels that follow each other on a stream become one of the vendor's models.
// What must differ at each replay, a random operator or a collective, is a step between two models.
#pragma once

#include "core/graph/capture.h"

namespace npu::ops::aclnn {

// Calls `enqueue` with the driver's stream that takes this stream's work: in a capture, a model's.
void enqueue_on(c10::Stream stream, c10::function_ref<void(driver::Stream&)> enqueue);

// Runs an operator that fills a tensor from a random position, at once or at each replay.
void fill_randomly(const at::Tensor& tensor, const std::optional<at::Generator>& generator,
                   std::function<void(const at::Tensor&, RandomPosition)> fill);

void register_capture_rules();

}  // namespace npu::ops::aclnn
