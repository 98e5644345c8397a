#include "driver/cann/hccl/all_to_all_choice.h"

#include <algorithm>

namespace npu::cann {

AllToAllChoice::~AllToAllChoice() {
  if (memory_ == nullptr || device_.is_inherited()) return;
  device_.bind();
  aclrtFree.unchecked(memory_);
}

std::optional<bool> AllToAllChoice::is_even(const driver::DType& dtype) const {
  const auto found = is_even_.find(dtype.name);
  return found == is_even_.end() ? std::nullopt : std::optional(found->second);
}

void AllToAllChoice::note_vote(const driver::DType& dtype, bool is_even) {
  if (is_even && memory_ == nullptr) make_announcements();
  is_even_[dtype.name] = is_even;
}

void AllToAllChoice::make_announcements() {
  constexpr size_t kStride = 512 / sizeof(Split);  // Aligned like any tensor.
  const size_t size = spec_.global_ranks.size();
  memory_ = device_.allocate((kSplitCount + 1 + size / kStride) * kStride * sizeof(Split));
  if (memory_ == nullptr)
    throw framework_error(Code::kMemory, "NPU out of memory. None is left for an all-to-all.");
  Split* const words = static_cast<Split*>(memory_);
  std::vector<driver::Span> gathered;
  for (size_t rank = 0; rank < size; ++rank)
    gathered.push_back({words + kSplitCount * kStride + rank, 1});
  for (const Split split : {kNoSizes, kEqualSizes, kUnequalSizes}) {
    Split* const own = words + split * kStride;
    device_.copy(own, &split, sizeof(split), driver::CopyKind::kHostToDevice);
    announcements_[split] = {.kind = driver::Kind::kAllGather,
                             .dtype = {"int32", sizeof(Split), driver::Arithmetic::kInt32},
                             .inputs = {{own, 1}},
                             .outputs = gathered};
  }
}

const driver::Operation& AllToAllChoice::announcement(const driver::Operation& all_to_all) const {
  if (all_to_all.is_declared_even) return announcements_[kNoSizes];
  return announcements_[even_count(all_to_all) ? kEqualSizes : kUnequalSizes];
}

bool AllToAllChoice::read_announcements(const driver::DType& dtype) {
  std::vector<Split> splits(spec_.global_ranks.size());
  device_.copy(splits.data(), announcements_[kNoSizes].outputs[0].data,
               splits.size() * sizeof(Split), driver::CopyKind::kDeviceToHost);
  const auto without = std::ranges::find(splits, kNoSizes);
  if (without == splits.end()) return is_even_[dtype.name] = false;
  const auto unequal = std::ranges::find(splits, kUnequalSizes);
  if (unequal == splits.end()) return true;
  throw dist_error(Code::kHccl, "Collective mismatch in group '", spec_.name, "': rank ",
                   spec_.global_ranks[without - splits.begin()],
                   " called all_to_all without split sizes, which says that all ranks' parts are ",
                   "equal, but those of rank ", spec_.global_ranks[unequal - splits.begin()],
                   " are not. Pass split sizes on every rank.");
}

}  // namespace npu::cann
