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

void check_tensors(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & kNextKeys;
  const DispatchKey next = keys.highestPriorityTypeId();
  const bool is_sparse = next == DispatchKey::SparseCPU || next == DispatchKey::SparseCsrCPU;
  if (next != DispatchKey::CPU && !is_sparse) return op.redispatchBoxed(keys, stack);

  const auto group = group_of(op.schema(), *stack);
  const bool only_npu =
      group->hasBackendForDeviceType(kNpu) && !group->hasBackendForDeviceType(c10::kCPU);
  auto* ours = only_npu ? dynamic_cast<ProcessGroupHCCL*>(group->getBackend(kNpu).get()) : nullptr;
  if (ours == nullptr) return op.redispatchBoxed(keys, stack);
  try {
    raise(dist_error(Code::kType, "hccl takes dense tensors on the NPU, but got a ",
                     is_sparse ? "sparse " : "", "CPU tensor. Move it with ",
                     is_sparse ? ".to_dense()" : "", ".npu(), or create the group with ",
                     "backend='cpu:gloo,npu:hccl' to use both devices."));
  } catch (const c10::Error&) {
    if (!ours->defer_error(std::current_exception())) throw;
    // Each operator returns a work object, empty inside a block, and some their first argument too.
    torch::jit::drop(*stack, op.schema().arguments().size() - (op.schema().returns().size() - 1));
    stack->emplace_back(c10::intrusive_ptr<c10d::Work>());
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
    }
  }
}

}  // namespace npu::hccl
