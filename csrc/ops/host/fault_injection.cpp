#include "ops/host/fault_injection.h"

#include <bit>
#include <cstring>

#include "core/runtime/device.h"
#include "core/runtime/errors.h"
#include "driver/host/faults/faults.h"

namespace npu::ops {
namespace {

constexpr std::string_view kFlippedOperators[] = {
    "aten::mm",      "aten::addmm",      "aten::addmm_",      "aten::bmm",
    "aten::baddbmm", "aten::baddbmm_",   "aten::addbmm",      "aten::addbmm_",
    "aten::mv",      "aten::addmv",      "aten::addmv_",      "aten::dot",
    "aten::_int_mm", "aten::_scaled_mm", "aten::_grouped_mm", "aten::_addmm_activation",
};

// Zero for a type whose bits are flipped like an integer's.
uint64_t exponent_mask(at::ScalarType type) {
  switch (type) {
    case at::kHalf:
      return 0x7c00;
    case at::kBFloat16:
      return 0x7f80;
    case at::kFloat:
      return 0x7f80'0000;
    case at::kDouble:
      return 0x7ff0'0000'0000'0000;
    default:
      return 0;
  }
}

std::byte* element_at(const at::Tensor& tensor, uint64_t position) {
  int64_t offset = 0;
  for (int64_t dim = tensor.dim() - 1; dim >= 0; --dim) {
    offset += static_cast<int64_t>(position % tensor.size(dim)) * tensor.stride(dim);
    position /= tensor.size(dim);
  }
  return static_cast<std::byte*>(tensor.data_ptr()) + offset * tensor.element_size();
}

// The flips that harm training set a high bit of an exponent. This one looks for an element that
// it makes far larger and leaves finite, so that neither rounding hides it nor a NaN betrays it.
void flip_one_bit(const at::Tensor& tensor, uint64_t random) {
  constexpr uint64_t kMostTried = 4096;
  const uint64_t count = tensor.numel(), mask = exponent_mask(tensor.scalar_type());
  const size_t size = tensor.element_size();
  for (uint64_t tried = 0; mask != 0 && tried < std::min(count, kMostTried); ++tried) {
    std::byte* element = element_at(tensor, random % count + tried);
    uint64_t bits = 0;
    std::memcpy(&bits, element, size);
    const uint64_t clear = mask & ~bits;
    if (clear == mask || std::popcount(clear) < 2) continue;
    bits |= std::bit_floor(clear);
    std::memcpy(element, &bits, size);
    return;
  }
  element_at(tensor, random)[size - 1] ^= std::byte{0x40};
}

// The start of the first output. The gaps of a view may belong to other tensors.
std::optional<driver::MemoryRange> page_of(std::span<const c10::IValue> outputs) {
  constexpr size_t kPage = 4096;
  std::optional<driver::MemoryRange> page;
  for (const c10::IValue& output : outputs) {
    for_each_tensor(output, [&](const at::Tensor& tensor) {
      if (page || tensor.layout() != at::kStrided || tensor.numel() == 0) return;
      const size_t bytes =
          tensor.is_non_overlapping_and_dense() ? tensor.nbytes() : tensor.itemsize();
      page = {tensor.data_ptr(), std::min(bytes, kPage)};
    });
  }
  return page;
}

}  // namespace

FaultInjection::FaultInjection(const c10::OperatorHandle& op, int device)
    : op_(op), device_(static_cast<host::Device&>(open_device(static_cast<DeviceIndex>(device)))) {}

void FaultInjection::finish(std::span<const c10::IValue> outputs) {
  const int id = device_.physical_id();
  if (const auto slow = host::injected_fault(host::FaultKind::kSlowDevice, id)) {
    for (const host::Delay delay(start_, slow->factor); delay.spin();) {
    }
  }
  if (std::ranges::count(kFlippedOperators, op_.operator_name().name) > 0) {
    const at::Tensor& product = outputs.front().toTensor();
    if (product.layout() == at::kStrided && product.numel() > 0) {
      if (const auto flip = host::injected_fault(host::FaultKind::kBitFlip, id)) {
        flip_one_bit(product, flip->random);
      }
    }
  }
  if (const auto page = page_of(outputs); page && host::injects_uce(id)) {
    device_.lose_memory(*page);
    with_torch_errors([&] { device_.fault().check(); });
  }
}

}  // namespace npu::ops
