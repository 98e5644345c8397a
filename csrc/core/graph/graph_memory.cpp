#include "core/graph/graph_memory.h"

#include "core/runtime/errors.h"
#include "core/runtime/stream_capture.h"

namespace npu {

void GraphMemory::note(const at::Tensor& tensor, const Extent& extent, Access access,
                       std::optional<Allocator::Identity> allocation) {
  Input& input = inputs_[{extent.base, allocation ? allocation->serial : 0}];
  if (input.description.empty()) {
    input.description = concat(tensor.scalar_type(), " tensor of size ", tensor.sizes());
  }
  // Whoever makes a storage that owns nothing answers for its memory. And graphs that share a pool
  // go on using what they have freed.
  const c10::Storage& storage = tensor.storage();
  if (storage.data_ptr().get_context() != nullptr &&
      !(allocation && allocation->pool == own_.pool)) {
    input.must_last = true;
    if (!allocation) input.storage = storage.getWeakStorageImpl();
  }
  if (access == Access::kRead && input.not_overwritten.overlaps(extent)) read_.insert(extent);
  if (access == Access::kOverwrite && overwritten_.insert(extent).second) {
    input.not_overwritten.remove(extent);
  }
}

void GraphMemory::note(std::span<const sanitizer::Operand> operands) {
  for (const auto& each : operands) operands_.insert({each.extent, each.is_written, "a tensor"});
}

void GraphMemory::check_races(c10::Stream stream) const {
  if (!is_sanitized_ || !sanitizer::checks_this_thread()) return;
  sanitizer::check({"A graph's replay", stream, current_call_stack()},
                   std::vector(operands_.begin(), operands_.end()));
}

void GraphMemory::prepare_replay() const {
  for (const auto& [key, input] : inputs_) {
    if (!input.must_last) continue;
    const auto& [data, serial] = key;
    const auto present = allocator().identify(data);
    if (input.storage ? !input.storage->expired() : present && present->serial == serial) continue;
    raise(graph_error(Code::kPointer, "The graph cannot be replayed: a ", input.description,
                      " that it uses has been freed or given other memory since it was captured. ",
                      "Keep such tensors alive and change them in place, as with copy_(), or ",
                      "capture again."));
  }
  if (!allocator().has_unsafe_memory()) return;
  for (const Extent& extent : read_) check_access(extent, Access::kRead, "a graph's replay");
  for (const Extent& extent : overwritten_)
    check_access(extent, Access::kOverwrite, "a graph's replay");
  for (const Extent& extent : overwritten_) allocator().mark_safe(extent);
  allocator().mark_safe(own_);
}

}  // namespace npu
