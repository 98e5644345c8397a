#include "ops/host/replay_output_allocator.h"

#include "ops/common/copy_elements.h"

namespace npu::ops {
namespace {

bool is_laid_out_alike(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.storage_offset() == b.storage_offset() && a.dtype() == b.dtype();
}

}  // namespace

bool is_same_place(const at::Tensor& a, const at::Tensor& b) {
  return is_laid_out_alike(a, b) && (a.storage().data() == b.storage().data() || a.numel() == 0);
}

ReplayOutputAllocator::Scope::Scope(ReplayOutputAllocator& allocator)
    : outer_(std::exchange(active_, &allocator)) {
  allocator.allocations_.clear();
}

c10::DataPtr ReplayOutputAllocator::allocate(size_t bytes, c10::Allocator& ordinary) {
  const auto target = std::ranges::find(targets_, allocations_.size(), &Target::allocation);
  c10::DataPtr memory;
  if (target != targets_.end() && target->view.storage().nbytes() == bytes) {
    void* data = const_cast<void*>(target->view.storage().data());
    memory = c10::DataPtr(data, data, c10::detail::deleteNothing, c10::kCPU);
  } else {
    memory = ordinary.allocate(bytes);
  }
  allocations_.push_back({memory.get(), bytes});
  return memory;
}

bool ReplayOutputAllocator::has_lent(const void* data) const {
  return std::ranges::any_of(
      targets_, [&](const Target& target) { return target.view.storage().data() == data; });
}

bool ReplayOutputAllocator::place(std::span<const at::Tensor* const> results) {
  if (results.size() != targets_.size()) return false;
  std::vector<std::pair<const Target*, at::Tensor>> astray;
  for (size_t i = 0; i < results.size(); ++i) {
    const at::Tensor& result = *results[i];
    Target& target = targets_[i];
    if (is_same_place(result, target.view)) continue;
    if (result.sizes() != target.view.sizes() || result.dtype() != target.view.dtype()) {
      return false;
    }
    learn(target, result);
    // It may lie where another result belongs.
    astray.emplace_back(&target, has_lent(result.storage().data()) ? result.clone() : result);
  }
  for (const auto& [target, result] : astray) copy_elements(target->view, result);
  return true;
}

void ReplayOutputAllocator::learn(Target& target, const at::Tensor& result) const {
  target.allocation = SIZE_MAX;
  // A kernel that holds on to its result must not be given the graph's memory for it.
  if (!is_laid_out_alike(result, target.view) || result.use_count() > 1 ||
      result.storage().use_count() > 1) {
    return;
  }
  for (size_t i = allocations_.size(); i-- > 0;) {
    if (allocations_[i].data != result.storage().data()) continue;
    target.allocation = i;
    return;
  }
}

}  // namespace npu::ops
