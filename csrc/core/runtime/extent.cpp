#include "core/runtime/extent.h"

#include <ATen/EmptyTensor.h>

namespace npu {
namespace {

constexpr size_t kMostPieces = 1 << 20;

// Calls `visit(begin, end)` for each stretch of adjacent bytes. False if they are too many.
bool for_each_piece(const Extent& extent, const auto& visit) {
  std::vector<std::pair<size_t, size_t>> axes;  // Each one's stride in bytes, and its size.
  for (size_t i = 0; i < extent.sizes.size(); ++i) {
    axes.emplace_back(extent.strides[i] * extent.item_size, extent.sizes[i]);
  }
  std::ranges::sort(axes);
  size_t length = extent.item_size, count = 1;
  std::vector<std::pair<size_t, size_t>> outer;
  for (const auto& [stride, size] : axes) {
    if (stride <= length) {
      length += stride * (size - 1);
    } else if ((count *= size) > kMostPieces) {
      return false;
    } else {
      outer.emplace_back(stride, size);
    }
  }
  for (size_t piece = 0; piece < count; ++piece) {
    size_t begin = extent.begin, rest = piece;
    for (const auto& [stride, size] : outer) {
      begin += stride * (rest % size);
      rest /= size;
    }
    visit(begin, begin + length);
  }
  return true;
}

}  // namespace

std::optional<Extent> Extent::of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_privateuseone() || !tensor.has_storage()) return std::nullopt;
  const void* base = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  if (base == nullptr || tensor.numel() == 0) return std::nullopt;
  const size_t item_size = tensor.itemsize();
  return Extent{base, tensor.storage_offset() * item_size, item_size, tensor.sizes().vec(),
                tensor.strides().vec()};
}

size_t Extent::end() const {
  return begin + at::detail::computeStorageNbytes(sizes, strides, item_size);
}

bool ByteRanges::overlaps(const Extent& extent) const {
  if (!overlaps(extent.begin, extent.end())) return false;
  bool is_found = false;
  const auto look = [&](size_t begin, size_t end) { is_found = is_found || overlaps(begin, end); };
  return !for_each_piece(extent, look) || is_found;
}

void ByteRanges::remove(const Extent& extent) {
  if (!overlaps(extent.begin, extent.end())) return;
  for_each_piece(extent, [&](size_t begin, size_t end) { remove(begin, end); });
}

bool ByteRanges::overlaps(size_t begin, size_t end) const {
  const auto next = ends_.lower_bound(end);
  return next != ends_.begin() && std::prev(next)->second > begin;
}

void ByteRanges::remove(size_t begin, size_t end) {
  while (overlaps(begin, end)) {
    const auto last = std::prev(ends_.lower_bound(end));
    const auto [from, to] = *last;
    ends_.erase(last);
    if (from < begin) ends_.emplace(from, begin);
    if (to > end) ends_.emplace(end, to);
  }
}

}  // namespace npu
