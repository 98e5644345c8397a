// Graphs on a card. Kernels that follow each other on a stream become one of the vendor's models.
// What must differ at each replay, a random operator or a collective, is a step between two models.
#pragma once

#include "core/graph/capture.h"

namespace npu::ops::aclnn {

// Calls `enqueue` with the driver's stream that takes this stream's work: in a capture, a model's.
void enqueue_on(c10::Stream stream, c10::function_ref<void(driver::Stream&)> enqueue);

// Launches a random operator at once or at each replay. `draw` may use no tensor but those that it
// is given, which stand for these.
using Draw = std::function<void(at::TensorList, uint64_t seed, uint64_t offset)>;
void draw_randomly(at::TensorList tensors, const std::optional<at::Generator>& generator,
                   Draw draw);

void register_capture_rules();

}  // namespace npu::ops::aclnn
