#include "distributed/foreign_tensors.h"

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "core/errors.h"
#include "distributed/process_group.h"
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
  if (ours == nullptr || !ours->defer_error(std::current_exception())) throw;
  // Each operator returns a work object, empty inside a block, and some their first argument too.
  torch::jit::drop(*stack, op.schema().arguments().size() - (op.schema().returns().size() - 1));
  stack->emplace_back(c10::intrusive_ptr<c10d::Work>());
}

void check_tensors(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & kNextKeys;
  const DispatchKey next = keys.highestPriorityTypeId();
  // In any group, because the host driver would hand Gloo a CPU twin, and lose the result.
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
    }
  }
}

}  // namespace npu::hccl
