#include "ops/cann/model_step.h"

#include "driver/cann/runtime/model.h"
#include "profiler/trace.h"

namespace npu::ops::aclnn {
namespace {

cann::Stream& vendor_stream(c10::Stream stream) {
  return static_cast<cann::Stream&>(driver_stream(stream));
}

class ModelStep final : public Step {
 public:
  // For one more launch.
  driver::Stream& recording_stream(c10::Stream stream) {
    if (!model_) model_.emplace(vendor_stream(stream).device());
    device_ = stream.device_index();
    ++launches_;
    return model_->recording_stream();
  }

  std::string name() const override { return concat("model of ", launches_, " launches"); }

  void seal() override {
    if (model_) model_->finish();
  }

  void launch(const GraphRng&) override {
    if (!model_) return;  // The vendor refused to begin, and the caller was told.
    const c10::Stream stream = current_stream(device_);
    const trace::Scope traced(trace::Work::kKernel, "npuGraphReplay", stream);
    model_->launch(vendor_stream(stream));
    check_fault(device_);
  }

 private:
  std::optional<cann::Model> model_;
  DeviceIndex device_ = -1;
  int launches_ = 0;
};

}  // namespace

void enqueue_on(c10::Stream stream, c10::function_ref<void(driver::Stream&)> enqueue) {
  const auto capture = capture_of(stream);
  if (!capture) return enqueue(driver_stream(stream));
  capture->extend<ModelStep>(stream,
                             [&](ModelStep& step) { enqueue(step.recording_stream(stream)); });
}

void draw_randomly(at::TensorList tensors, const std::optional<at::Generator>& generator,
                   Draw draw) {
  // A kernel may use more numbers of its sequence than the generator has advanced by.
  constexpr uint64_t kNumbersPerOffset = uint64_t{1} << 22;
  const auto draw_at = [draw = std::move(draw)](at::TensorList targets, RandomPosition position) {
    draw(targets, position.seed, position.offset * kNumbersPerOffset % (uint64_t{1} << 63));
  };
  const DeviceIndex device = tensors.front().device().index();
  const RandomPosition position = draw_position(generator, device);
  const auto capture = current_capture(device);
  if (!capture) return draw_at(tensors, position);
  std::vector<at::Tensor> borrowed;
  for (const at::Tensor& each : tensors) borrowed.push_back(borrow(each));
  capture->add(current_stream(device), make_step("random numbers", [=](const GraphRng& rng) {
                 draw_at(borrowed, rng.resolve(position));
               }));
}

void register_capture_rules() {
  capture_rules().native_handle = [](c10::Stream stream) {
    void* found = nullptr;
    enqueue_on(stream, [&](driver::Stream& target) { found = target.handle(); });
    return found;
  };
}

}  // namespace npu::ops::aclnn
