#include "ops/cann/kernels/causal_mask.h"

#include <ATen/ops/ones.h>

#include "core/graph/capture.h"
#include "core/runtime/errors.h"
#include "ops/cann/assertions.h"

namespace npu::ops::aclnn {
namespace {

constexpr int64_t kTriangleSize = 2048;
constexpr const char* kNotTheTriangle =
    "npu_fusion_attention: sparse modes 2 to 4 need the atten_mask ones(2048, 2048).triu(1), in "
    "which true means hidden.";

// By its storage, because callers make a new view of their mask for each call.
struct MaskVersion {
  explicit MaskVersion(const Tensor& mask)
      : storage(mask.storage().getWeakStorageImpl()),
        view{mask.storage_offset(), mask.stride(-2), mask.stride(-1)},
        version(mask.is_inference() ? -1 : mask._version()) {}

  bool operator==(const MaskVersion&) const = default;

  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::array<int64_t, 3> view;
  int64_t version;
};

}  // namespace

Tensor causal_mask(DeviceIndex device) {
  static std::mutex mutex;
  static auto& masks = *new std::array<Tensor, kMaxDevices>;
  const std::lock_guard lock(mutex);
  if (!masks[device].defined()) {
    masks[device] = resident(device, at::ones({kTriangleSize, kTriangleSize}, at::kBool).triu_(1));
  }
  return masks[device];
}

void check_causal_mask(const Tensor& mask) {
  static std::mutex mutex;
  static auto& checked = *new std::vector<MaskVersion>;
  const MaskVersion given(mask);
  if (const std::lock_guard lock(mutex); std::ranges::count(checked, given) > 0) return;
  const DeviceIndex device = mask.device().index();
  const Tensor differences = mask.ne(causal_mask(device));
  if (current_capture(device)) return assert_none(differences, kNotTheTriangle);
  if (differences.any().item<bool>()) raise(ops_error(Code::kValue, kNotTheTriangle));
  const std::lock_guard lock(mutex);
  std::erase_if(checked, [&](const MaskVersion& each) {
    return each.storage.expired() || (each.storage == given.storage && each.view == given.view);
  });
  checked.push_back(given);
}

}  // namespace npu::ops::aclnn
