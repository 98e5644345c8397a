#include "core/graph/graph_steps.h"

#include <c10/core/InferenceMode.h>

#include "core/graph/capture.h"

namespace npu {

std::unique_ptr<Step> make_step(std::string name, std::function<void(const GraphRng&)> launch) {
  struct Call final : Step {
    std::string name() const override { return text; }
    void launch(const GraphRng& rng) override { function(rng); }

    std::string text;
    std::function<void(const GraphRng&)> function;
  };
  auto call = std::make_unique<Call>();
  call->text = std::move(name);
  call->function = std::move(launch);
  return call;
}

at::Tensor borrow(const at::Tensor& tensor) {
  if (const auto extent = Extent::of(tensor)) {
    const auto capture = current_capture(tensor.device().index());
    if (capture) capture->will_use(tensor, *extent, Access::kUnknown);
  }
  const c10::InferenceMode usable_anywhere(false);
  const c10::Storage& storage = tensor.storage();
  c10::Storage memory(c10::Storage::use_byte_size_t(), storage.nbytes(),
                      c10::DataPtr(const_cast<void*>(storage.data()), tensor.device()));
  at::Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      std::move(memory), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  return alias;
}

}  // namespace npu
