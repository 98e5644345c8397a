#include "distributed/backend/foreign_tensors.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "core/runtime/errors.h"
#include "distributed/backend/process_group.h"
#include "ops/common/arguments.h"
#include "ops/registration.h"

namespace npu::hccl {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr DispatchKeySet kNextKeys(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect);

c10::intrusive_ptr<c10d::ProcessGroup> group_of(const c10::FunctionSchema& schema,
                                                const torch::jit::Stack& stack) {
  const size_t base = stack.size() - schema.arguments().size();
  return stack[base + *schema.argumentIndexWithName("process_group")]
      .toCustomClass<c10d::ProcessGroup>();
}

ProcessGroupHCCL* hccl_of(c10d::ProcessGroup& group) {
  if (!group.hasBackendForDeviceType(kNpu)) return nullptr;
  return dynamic_cast<ProcessGroupHCCL*>(group.getBackend(kNpu).get());
}

// Inside a coalescing block, the end of the block raises.
void refuse(const c10::OperatorHandle& op, torch::jit::Stack* stack, ProcessGroupHCCL* ours,
            const Error& error) try {
  raise(error);
} catch (const c10::Error&) {
  const auto of_block = ours != nullptr ? ours->defer_error(std::current_exception()) : nullptr;
  if (!of_block) throw;
  const auto async_op = op.schema().argumentIndexWithName("async_op");
  const bool is_async = async_op && ops::arguments_of(op, *stack)[*async_op].toBool();
  // Each operator returns a work object, and some their first argument too.
  torch::jit::drop(*stack, op.schema().arguments().size() - (op.schema().returns().size() - 1));
  stack->emplace_back(is_async ? of_block : nullptr);
}

void check_tensors(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & kNextKeys;
  const DispatchKey next = keys.highestPriorityTypeId();
  // In any group, because the host driver would hand Gloo a CPU alias, and lose the result.
  if (next == DispatchKey::SparsePrivateUse1 || next == DispatchKey::SparseCsrPrivateUse1) {
    return refuse(op, stack, hccl_of(*group_of(op.schema(), *stack)),
                  dist_error(Code::kType, "hccl takes dense tensors on the NPU, but got a sparse ",
                             "one. Call .to_dense(), or create embeddings with sparse=False."));
  }
  const bool is_sparse = next == DispatchKey::SparseCPU || next == DispatchKey::SparseCsrCPU;
  if (next != DispatchKey::CPU && !is_sparse) return op.redispatchBoxed(keys, stack);

  const auto group = group_of(op.schema(), *stack);
  auto* ours = group->hasBackendForDeviceType(c10::kCPU) ? nullptr : hccl_of(*group);
  if (ours == nullptr) return op.redispatchBoxed(keys, stack);
  refuse(op, stack, ours,
         dist_error(Code::kType, "hccl takes dense tensors on the NPU, but got a ",
                    is_sparse ? "sparse " : "", "CPU tensor. Move it with ",
                    is_sparse ? ".to_dense()" : "", ".npu(), or create the group with ",
                    "backend='cpu:gloo,npu:hccl' to use both devices."));
}

// PyTorch replaces a conjugate or negative view by a copy, and does not write a collective's result
// back. So such an output goes on as it is, to be refused.
class KeepLazyOutputs final : public c10::OperatorKernel {
 public:
  KeepLazyOutputs(const c10::OperatorHandle& op, DispatchKey key)
      : resolve_(op.getComputedKernelForDispatchKey(key)) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
    bool is_lost = false;
    ops::for_each_tensor(ops::arguments_of(op, *stack).front(), [&](const at::Tensor& output) {
      is_lost |= output.is_privateuseone() && (output.is_conj() || output.is_neg());
    });
    if (!is_lost) return resolve_.callBoxed(op, keys, stack);
    op.redispatchBoxed(keys.remove(DispatchKey::Conjugate).remove(DispatchKey::Negative), stack);
  }

 private:
  const c10::SafeKernelFunction resolve_;
};

void keep_lazy_outputs(const c10::OperatorHandle& op) {
  for (const DispatchKey key : {DispatchKey::Conjugate, DispatchKey::Negative}) {
    ops::register_kernel(op.operator_name(), key,
                         c10::KernelFunction::makeFromBoxedKernel(c10::BoxedKernel::makeFromFunctor(
                             std::make_unique<KeepLazyOutputs>(op, key))));
  }
}

}  // namespace

void register_foreign_tensor_check() {
  torch::Library& library = ops::open_library("c10d", DispatchKey::BackendSelect);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("c10d::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && op->hasKernelForDispatchKey(DispatchKey::PrivateUse1) &&
        op->schema().argumentIndexWithName("process_group")) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<check_tensors>());
      // All others have their output first.
      if (name.name != "c10d::send") keep_lazy_outputs(*op);
    }
  }
}

}  // namespace npu::hccl
