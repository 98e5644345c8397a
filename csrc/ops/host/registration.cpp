// Which operators take which path on the host driver.
#include "ops/registration.h"

#include <ATen/NativeFunctions.h>
#include <ATen/native/transformers/attention.h>

#include "ops/host/cpu_kernel.h"
#include "ops/host/cpu_views.h"

namespace npu::ops {
namespace {

using at::Tensor;
using c10::DispatchKey;

// Composite operators that are better run whole: convolutions would otherwise look for a vendor
// kernel, _chunk_cat, which FSDP uses, would launch once per chunk, and mode refuses this device.
constexpr std::string_view kRunWhole[] = {
    "aten::convolution", "aten::_convolution", "aten::convolution_backward",
    "aten::_chunk_cat",  "aten::mode",
};

bool loops_over_lists(const c10::OperatorName& name) {
  return name.name == "aten::split_with_sizes_copy" ||
         (name.name.starts_with("aten::_foreach_") && !name.overload_name.ends_with("out"));
}

void copy_on_host(const Tensor& destination, const Tensor& source) {
  const Launch launch(destination.device().index());
  CpuViews views(launch);
  const Tensor written = views.view(destination, /*is_written=*/true);
  written.copy_(views.view(source, /*is_written=*/false));
}

// The CPU's kernel takes no generator, so it would draw from the CPU's.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double p,
                                          std::optional<bool> train) {
  const Tensor mask = at::empty_like(input, input.options().dtype(at::kBool));
  if (!train.value_or(true)) return {input.clone(), mask.fill_(true)};
  mask.bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

// The fallback never sees an operator that has a composite kernel, so these are named one by one.
void register_over_composites(torch::Library& aten) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || op->hasKernelForDispatchKey(DispatchKey::PrivateUse1)) continue;
    const bool is_composite =
        op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
    if (!is_composite) continue;
    if (loops_over_lists(name)) {
      aten.impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunction<run_cpu_foreach>());
    } else if (op->hasKernelForDispatchKey(DispatchKey::CPU) ||
               std::ranges::count(kRunWhole, name.name) > 0) {
      aten.impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunction<run_cpu_kernel>());
    }
  }
}

}  // namespace

void register_host_operators() {
  register_copy(copy_on_host);
  register_recurrent_cells();
  register_sync_batch_norm();
  register_refusals();
  register_autocast();
  torch::Library& aten = open_library("aten");
  aten.impl("native_dropout", TORCH_FN(native_dropout));
  // Attention picks the kernel that it would pick on the CPU; the choice reads no data.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(
      at::native::_fused_sdp_choice_cpp);
  aten.impl("_fused_sdp_choice", TORCH_FN(at::native::_fused_sdp_choice_cpp));
  register_over_composites(aten);
}

void register_host_fallback() {
  open_library("_").fallback(torch::CppFunction::makeFromBoxedFunction<run_cpu_kernel>());
}

}  // namespace npu::ops
