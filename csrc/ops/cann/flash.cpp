#include "ops/cann/flash.h"

#include "core/errors.h"
#include "driver/round_up.h"

namespace npu::ops::aclnn {
namespace {

constexpr int64_t kMostHeads = 256, kLargestHead = 768, kLongestSequence = 1 << 20;
constexpr int64_t kCopiesOfStatistics = 8, kTriangleSize = 2048;
constexpr int64_t kCareForBlindRows = 2;

}  // namespace

Flash::Flash(Tensor query, Tensor key, Tensor value, std::string layout, int64_t head_size)
    : query(std::move(query)),
      key(std::move(key)),
      value(std::move(value)),
      layout(std::move(layout)),
      head_size(head_size) {}

int64_t Flash::size_of(In tensor, char dim) const {
  const size_t place = layout.find(dim);
  return place == layout.npos ? tensor.size(-1) / head_size : tensor.size(place);
}

std::array<int64_t, 4> Flash::scores_sizes() const {
  return {size_of(query, 'B'), size_of(query, 'N'), size_of(query, 'S'), size_of(key, 'S')};
}

bool Flash::fits() const {
  if (layout != "BNSD" && layout != "BSND" && layout != "BSH" && layout != "SBH") return false;
  if (head_size < 1 || head_size > kLargestHead) return false;
  for (const Tensor& each : {query, key, value}) {
    if (each.dim() != std::ssize(layout) || each.numel() == 0 || each.dtype() != query.dtype() ||
        each.device() != query.device() ||
        (each.dim() == 4 ? each.size(-1) != head_size : each.size(-1) % head_size != 0)) {
      return false;
    }
  }
  const auto [batch, heads, queries, keys] = scores_sizes();
  return has(kFloats, query.scalar_type()) && key.sizes() == value.sizes() &&
         size_of(key, 'B') == batch && heads <= kMostHeads && heads % size_of(key, 'N') == 0 &&
         std::max(queries, keys) <= kLongestSequence;
}

// The vendor's masks have two dimensions or four, and none is by head but not by batch entry.
Tensor Flash::vendor_mask() const {
  if (!mask.defined() || mask.dim() == 2) return mask;
  if (mask.size(1) > 1) return mask.expand({size_of(query, 'B'), -1, -1, -1});
  return mask.size(0) == 1 ? mask[0][0] : mask;
}

// One bit for each score. Backward makes it again, which saves keeping it.
Tensor Flash::dropout_mask() const {
  if (keep == 1) return {};
  const auto sizes = scores_sizes();
  const auto bytes = static_cast<int64_t>(round_up(c10::multiply_integers(sizes), 128) / 8);
  const Tensor bits = fresh(query, {bytes}, at::kByte);
  DropoutGenMask(sizes, 1 - keep, dropout.seed, dropout.offset, bits);
  return bits;
}

std::array<Tensor, 3> Flash::forward() const {
  const auto [batch, heads, queries, keys] = scores_sizes();
  const Tensor max = fresh(query, {batch, heads, queries, kCopiesOfStatistics}, at::kFloat);
  const Tensor sum = fresh(max), out = fresh(query);
  FlashAttentionScore(query, key, value, nullptr, dropout_mask(), nullptr, vendor_mask(), nullptr,
                      scale, keep, before, after, heads, layout.c_str(),
                      has_blind_rows ? kCareForBlindRows : 0, sparse_mode, max, sum,
                      fresh(query, {0}), out);
  return {out, max, sum};
}

std::array<Tensor, 3> Flash::backward(In grad, In out, In max, In sum) const {
  const auto [batch, heads, queries, keys] = scores_sizes();
  const auto statistic = [&, sizes = at::DimVector{batch, heads, queries, kCopiesOfStatistics}](
                             In given) { return given.to(at::kFloat).expand(sizes).contiguous(); };
  const Tensor dquery = fresh(query), dkey = fresh(key), dvalue = fresh(value);
  FlashAttentionScoreGrad(query, key, value, grad.to(query.scalar_type()), nullptr, dropout_mask(),
                          nullptr, vendor_mask(), statistic(max), statistic(sum), nullptr,
                          out.to(query.scalar_type()), nullptr, scale, keep, before, after, heads,
                          layout.c_str(), has_blind_rows ? kCareForBlindRows : 0, sparse_mode,
                          dquery, dkey, dvalue, fresh(query, {0}));
  return {dquery, dkey, dvalue};
}

// It lies outside the caching allocator and is complete on return, so any stream may read it.
Tensor causal_mask(DeviceIndex index) {
  static std::mutex mutex;
  static std::array<void*, kMaxDevices> masks{};
  driver::Device& device = open_device(index);
  const std::lock_guard lock(mutex);
  if (masks[index] == nullptr) {
    std::vector<uint8_t> rows(kTriangleSize * kTriangleSize, 1);
    for (int64_t row = 0; row < kTriangleSize; ++row) {
      std::fill_n(&rows[row * kTriangleSize], row + 1, 0);
    }
    void* memory = device.allocate(rows.size() + device.memory_rules().padding);
    if (memory == nullptr) {
      raise(ops_error(Code::kMemory, "NPU out of memory. Causal attention needs 4 MiB for its ",
                      "mask, outside the cache. Call torch.npu.empty_cache()."));
    }
    try {
      device.copy(memory, rows.data(), rows.size(), driver::CopyKind::kHostToDevice);
    } catch (const Error&) {
      device.free(memory);
      throw;
    }
    masks[index] = memory;
  }
  const c10::Device place(kNpu, index);
  return at::from_blob(
      masks[index], {kTriangleSize, kTriangleSize}, [](void*) {},
      at::device(place).dtype(at::kBool), place);
}

}  // namespace npu::ops::aclnn
