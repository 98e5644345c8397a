// Which operators take which path on the host driver.
#include "ops/registration.h"

#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/empty_like.h>

#include "core/graph/capture.h"
#include "ops/common/arguments.h"
#include "ops/common/stream_copy.h"
#include "ops/host/cpu_kernel.h"
#include "ops/host/strict.h"

namespace npu::ops {
namespace {

using at::Tensor;
using c10::DispatchKey;

// Composite operators that are better run whole: convolutions would otherwise look for a vendor
// kernel, _chunk_cat, which FSDP uses, would launch once per chunk, mode refuses this device,
// and repeat would double the dimensions, of which strict mode allows few.
constexpr std::string_view kRunWhole[] = {
    "aten::convolution", "aten::_convolution", "aten::convolution_backward",
    "aten::_chunk_cat",  "aten::mode",         "aten::repeat",
};

bool loops_over_lists(const c10::OperatorName& name) {
  return name.name == "aten::split_with_sizes_copy" ||
         (name.name.starts_with("aten::_foreach_") && !name.overload_name.ends_with("out"));
}

// Mixtures of experts count their routes with this. A card takes integers, and the CPU does not.
void histc(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& input = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  const at::ScalarType dtype = input.toTensor().scalar_type();
  const bool is_integral = at::isIntegralType(dtype, /*includeBool=*/false);
  if (is_integral) input = input.toTensor().to(is_strict() ? at::kFloat : at::kDouble);
  run_cpu_kernel(op, stack);
  if (is_integral) stack->back() = stack->back().toTensor().to(dtype);
}

// In half precision, the CPU's kernel leaves most of the parameters as they were.
void fused_sgd(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  std::vector<std::pair<Tensor, Tensor>> widened;
  for (c10::IValue& list : arguments_of(op, *stack).first(3)) {
    convert_tensors(list, [&](const Tensor& each) {
      if (!c10::isReducedFloatingType(each.scalar_type())) return each;
      return widened.emplace_back(each, each.to(at::kFloat)).second;
    });
  }
  run_cpu_kernel(op, stack);
  for (const auto& [narrow, wide] : widened) narrow.copy_(wide);
}

// The CPU's kernel takes no generator, so it would draw from the CPU's.
std::tuple<Tensor, Tensor> native_dropout(const Tensor& input, double p,
                                          std::optional<bool> train) {
  const Tensor mask = at::empty_like(input, input.options().dtype(at::kBool));
  if (!train.value_or(true)) return {input.clone(), mask.fill_(true)};
  mask.bernoulli_(1 - p);
  return {input.mul(mask).mul_(p == 1 ? 0 : 1 / (1 - p)), mask};
}

// These take sparse tensors of any device, and call other operators to touch their memory.
constexpr std::string_view kCrossesDevices[] = {"aten::copy_", "aten::copy_sparse_to_sparse_",
                                                "aten::empty_like"};

template <DispatchKey kCpuKey>
void run_sparse_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (std::ranges::count(kCrossesDevices, op.operator_name().name) == 0) {
    return run_cpu_kernel_for(kCpuKey, op, stack);
  }
  if (is_strict()) check_card_limits(op, arguments_of(op, *stack));
  op.callBoxedForDispatchKey(kCpuKey, *stack);
}

template <void (*kKernel)(const c10::OperatorHandle&, torch::jit::Stack*)>
void override_kernel(const c10::OperatorHandle& op, DispatchKey key) {
  if (op.hasKernelForDispatchKey(key)) return;
  register_kernel(op.operator_name(), key, c10::KernelFunction::makeFromBoxedFunction<kKernel>());
}

void register_dense(const std::vector<c10::OperatorHandle>& composites) {
  for (const c10::OperatorHandle& op : composites) {
    if (loops_over_lists(op.operator_name())) {
      override_kernel<run_cpu_foreach>(op, DispatchKey::PrivateUse1);
    } else if (op.hasKernelForDispatchKey(DispatchKey::CPU) ||
               std::ranges::count(kRunWhole, op.operator_name().name) > 0) {
      override_kernel<run_cpu_kernel>(op, DispatchKey::PrivateUse1);
    }
  }
}

template <DispatchKey kCpuKey>
void register_sparse(DispatchKey key, const std::vector<c10::OperatorHandle>& composites) {
  for (const c10::OperatorHandle& op : composites) {
    if (op.hasKernelForDispatchKey(kCpuKey)) override_kernel<run_sparse_kernel<kCpuKey>>(op, key);
  }
  open_library("_", key).fallback(
      torch::CppFunction::makeFromBoxedFunction<run_sparse_kernel<kCpuKey>>());
}

}  // namespace

void register_host_operators() {
  capture_rules().runs_work = true;
  set_stream_copy(enqueue_host_copy);
  register_common_operators(copy_on_host, /*has_sparse=*/true);
  torch::Library& aten = open_library("aten");
  aten.impl("histc", torch::CppFunction::makeFromBoxedFunction<histc>());
  for (const char* name : {"_fused_sgd_", "_fused_sgd_.tensor_lr"}) {
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<fused_sgd>());
  }
  aten.impl("native_dropout", TORCH_FN(native_dropout));
  // Attention picks the kernel that it would pick on the CPU; the choice reads no data.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(
      at::native::_fused_sdp_choice_cpp);
  aten.impl("_fused_sdp_choice", TORCH_FN(at::native::_fused_sdp_choice_cpp));
  const auto composites = composite_operators();
  register_dense(composites);
  register_sparse<DispatchKey::SparseCPU>(DispatchKey::SparsePrivateUse1, composites);
  register_sparse<DispatchKey::SparseCsrCPU>(DispatchKey::SparseCsrPrivateUse1, composites);
}

void register_host_fallback() {
  open_library("_").fallback(torch::CppFunction::makeFromBoxedFunction<run_cpu_kernel>());
}

}  // namespace npu::ops
