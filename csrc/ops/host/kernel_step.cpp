#include "ops/host/kernel_step.h"

#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "core/memory/storage.h"
#include "core/runtime/errors.h"
#include "ops/common/arguments.h"
#include "ops/host/cpu_kernel.h"
#include "ops/host/cpu_views.h"
#include "ops/host/replay_output_allocator.h"

namespace npu::ops {
namespace {

using at::Tensor;
using c10::IValue;

class KernelStep final : public Step {
 public:
  // Before the kernel runs, since that draws from the generators.
  KernelStep(const c10::OperatorHandle& op, DeviceIndex device, std::span<const IValue> arguments)
      : op_(op), device_(device), arguments_(arguments.begin(), arguments.end()) {
    for (size_t i = 0; i < arguments_.size(); ++i) {
      IValue& value = arguments_[i];
      if (value.isDevice()) value = c10::Device(c10::kCPU);
      if (!is_generator(value, op.schema().arguments()[i])) continue;
      draws_.emplace_back(i, next_position(value.toOptional<at::Generator>(), device));
      value = IValue();
    }
  }

  // Afterwards, when `out=` arguments have their sizes and their memory.
  void take_views(std::span<const IValue> results) {
    const c10::InferenceMode usable_anywhere(false);
    // A kernel may change the views that it is given, so those of the recorded places are apart.
    CpuViews given(current_stream(device_)), recorded(current_stream(device_));
    for (size_t i = 0; i < arguments_.size(); ++i) {
      convert_tensors(arguments_[i], [&](Tensor tensor) {
        if (!tensor.defined() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
        // As on a card, a number on the CPU is read once, at the capture.
        if (!tensor.is_privateuseone()) return tensor.detach().clone();
        const Tensor view = given.view(tensor, false);
        if (is_written(op_.schema().arguments()[i])) {
          written_.push_back({view, recorded.view(tensor, false)});
        }
        return view;
      });
    }
    for (const IValue& result : results) {
      for_each_tensor(result, [&](const Tensor& each) {
        outputs_.expect(each.is_privateuseone() ? recorded.view(each, false) : each);
      });
    }
  }

  std::string name() const override { return c10::toString(op_.operator_name()); }

  void launch(const GraphRng& rng) override {
    const Launch launch(device_, op_.operator_name().name);
    const c10::AutoGradMode as_captured(has_grad_mode_);
    stack_ = arguments_;
    for (const auto& [index, position] : draws_) {
      stack_[index] = cpu_generator(rng.resolve(position));
    }
    {
      const ReplayOutputAllocator::Scope scope(outputs_);
      call_cpu_kernel(device_, op_, stack_);
    }
    const bool is_placed = place_written() && place_results();
    stack_.clear();
    if (is_placed) return;
    raise(graph_error(Code::kValue, "A result of ", op_.operator_name(), " has another size or ",
                      "dtype than at the capture. A graph cannot hold an operator whose results' ",
                      "sizes depend on the data."));
  }

 private:
  struct Written {
    Tensor given, recorded;
  };

  // A few kernels give an `out=` argument other memory rather than fill it.
  bool place_written() {
    bool fits = true;
    for (auto& [given, recorded] : written_) {
      if (is_same_place(given, recorded)) continue;
      fits = fits && given.sizes() == recorded.sizes();
      if (fits) recorded.copy_(given.clone());
      const c10::Storage& memory = recorded.storage();
      given.set_(at::from_blob(const_cast<void*>(memory.data()),
                               {static_cast<int64_t>(memory.nbytes())}, at::kByte)
                     .storage(),
                 recorded.storage_offset(), recorded.sizes(), recorded.strides());
    }
    return fits;
  }

  bool place_results() {
    c10::SmallVector<const Tensor*, 4> results;
    for (const IValue& result : stack_) {
      for_each_tensor(result, [&](const Tensor& each) { results.push_back(&each); });
    }
    return outputs_.place(results);
  }

  const c10::OperatorHandle op_;
  const DeviceIndex device_;
  const bool has_grad_mode_ = c10::GradMode::is_enabled();
  torch::jit::Stack arguments_, stack_;
  std::vector<std::pair<size_t, RandomPosition>> draws_;  // By the generator's argument.
  std::vector<Written> written_;
  ReplayOutputAllocator outputs_;
};

}  // namespace

void capture_kernel(Capture& capture, DeviceIndex device, const c10::OperatorHandle& op,
                    torch::jit::Stack& stack, c10::function_ref<void()> run) {
  const std::span<const IValue> arguments = arguments_of(op, stack);
  const size_t base = stack.size() - arguments.size();
  const auto refuse_sparse = [&](const Tensor& tensor) {
    if (tensor.layout() == at::kStrided) return;
    capture.refuse(concat("Running ", op.operator_name(), " with a sparse tensor"),
                   "Its size depends on its data. Use a dense one.");
  };
  std::vector<std::pair<Tensor, const void*>> unmovable;  // Their contents still matter.
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    for_each_tensor(arguments[i], [&](const Tensor& tensor) {
      refuse_sparse(tensor);
      if (!tensor.is_privateuseone() || !is_updated(argument)) return;
      prepare_for_writing(tensor.storage());
      capture.will_write(tensor);
      const void* data = tensor.storage().data();
      if (data != nullptr && !(argument.is_out() && capture.has_allocated(data))) {
        unmovable.emplace_back(tensor, data);
      }
    });
  }
  auto step = std::make_unique<KernelStep>(op, device, arguments);
  run();
  for (const auto& [tensor, data] : unmovable) {
    if (tensor.storage().data() == data) continue;
    capture.refuse(concat("Growing an argument, as ", op.operator_name(), " has done,"),
                   "Give it its final size beforehand.");
  }
  const std::span<const IValue> results = std::span(stack).subspan(base);
  for (const IValue& result : results) for_each_tensor(result, refuse_sparse);
  step->take_views(results);
  capture.add(current_stream(device), std::move(step));
}

}  // namespace npu::ops
