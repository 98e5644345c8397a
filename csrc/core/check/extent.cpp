#include "core/check/extent.h"

#include <ATen/EmptyTensor.h>

#include <numeric>

namespace npu {
namespace {

constexpr size_t kMostPieces = 1 << 20;

// The stretches of adjacent bytes that an extent is made of.
struct Pieces {
  explicit Pieces(const Extent& extent) : length(extent.item_size) {
    std::vector<std::pair<size_t, size_t>> axes;
    for (size_t i = 0; i < extent.sizes.size(); ++i) {
      if (extent.sizes[i] > 1) axes.emplace_back(extent.strides[i] * length, extent.sizes[i]);
    }
    std::ranges::sort(axes);
    for (const auto& [stride, size] : axes) {
      if (stride <= length) {
        length += stride * (size - 1);
      } else {
        count *= size;
        period = std::gcd(period, stride);
        outer.emplace_back(stride, size);
      }
    }
  }

  // Calls `visit(begin, end)` for each. False if they are too many.
  bool for_each(size_t first, const auto& visit) const {
    if (count > kMostPieces) return false;
    for (size_t piece = 0; piece < count; ++piece) {
      size_t begin = first, rest = piece;
      for (const auto& [stride, size] : outer) {
        begin += stride * (rest % size);
        rest /= size;
      }
      visit(begin, begin + length);
    }
    return true;
  }

  size_t length, count = 1;
  size_t period = 0;                             // Their starts lie a multiple of this apart.
  std::vector<std::pair<size_t, size_t>> outer;  // Each axis's stride in bytes, and its size.
};

}  // namespace

std::optional<Extent> Extent::of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_privateuseone() ? on_any_device(tensor) : std::nullopt;
}

std::optional<Extent> Extent::on_any_device(const at::Tensor& tensor) {
  if (!tensor.has_storage() || tensor.is_nested()) return std::nullopt;
  const void* base = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  if (base == nullptr || tensor.numel() == 0) return std::nullopt;
  const size_t item_size = tensor.itemsize();
  return Extent{base, tensor.storage_offset() * item_size, item_size, tensor.sizes().vec(),
                tensor.strides().vec()};
}

size_t Extent::end() const {
  return begin + at::detail::computeStorageNbytes(sizes, strides, item_size);
}

bool Extent::overlaps(const Extent& other) const {
  if (other.first_byte() < first_byte()) return other.overlaps(*this);
  const size_t distance = other.first_byte() - first_byte();
  if (distance >= end() - begin) return false;
  const Pieces own(*this), others(other);
  if (own.count == 1) return true;
  // This settles columns of one matrix, and interleaved elements, however many they are.
  const size_t period = std::gcd(own.period, others.period), phase = distance % period;
  if (phase >= own.length && phase + others.length <= period) return false;
  std::vector<size_t> starts;
  if (!own.for_each(0, [&](size_t start, size_t) { starts.push_back(start); })) return true;
  std::ranges::sort(starts);
  bool is_found = false;
  const auto look = [&](size_t start, size_t stop) {
    is_found = is_found || *std::prev(std::ranges::lower_bound(starts, stop)) + own.length > start;
  };
  return !others.for_each(distance, look) || is_found;
}

bool ByteRanges::overlaps(const Extent& extent) const {
  if (!overlaps(extent.begin, extent.end())) return false;
  bool is_found = false;
  const auto look = [&](size_t begin, size_t end) { is_found = is_found || overlaps(begin, end); };
  return !Pieces(extent).for_each(extent.begin, look) || is_found;
}

void ByteRanges::remove(const Extent& extent) {
  if (!overlaps(extent.begin, extent.end())) return;
  Pieces(extent).for_each(extent.begin, [&](size_t begin, size_t end) { remove(begin, end); });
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
