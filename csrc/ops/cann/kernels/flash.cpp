#include "ops/cann/kernels/flash.h"

#include "util/round_up.h"

namespace npu::ops::aclnn {
namespace {

constexpr int64_t kLongestSequence = 1 << 20;
constexpr size_t kMostSequences = 2048;
constexpr int64_t kCopiesOfStatistics = 8;
constexpr int64_t kCareForBlindRows = 2;
constexpr const char* kStatisticsByToken = "same_as_input";

int64_t length_of(const std::vector<int64_t>& ends, size_t index) {
  return ends[index] - (index == 0 ? 0 : ends[index - 1]);
}

}  // namespace

Flash::Flash(Tensor query, Tensor key, Tensor value, std::string layout, int64_t head_size)
    : query(std::move(query)),
      key(std::move(key)),
      value(std::move(value)),
      layout(std::move(layout)),
      head_size(head_size) {}

int64_t Flash::size_of(In tensor, char dim) const {
  if (is_packed() && dim != 'N') return dim == 'B' ? 1 : tensor.size(0);
  const size_t place = layout.find(dim);
  return place == layout.npos ? tensor.size(-1) / head_size : tensor.size(place);
}

std::array<int64_t, 4> Flash::scores_sizes() const {
  return {size_of(query, 'B'), size_of(query, 'N'), size_of(query, 'S'), size_of(key, 'S')};
}

bool Flash::fits() const {
  if (layout != "BNSD" && layout != "BSND" && layout != "BSH" && layout != "SBH" && !is_packed())
    return false;
  if (head_size < 1 || head_size > kLargestHead) return false;
  for (const Tensor& each : {query, key, value}) {
    if (each.dim() != std::ssize(layout) || each.numel() == 0 || each.dtype() != query.dtype() ||
        each.device() != query.device() ||
        (layout.back() == 'D' ? each.size(-1) != head_size : each.size(-1) % head_size != 0)) {
      return false;
    }
  }
  const auto [batch, heads, queries, keys] = scores_sizes();
  return has(kFloats, query.scalar_type()) && key.sizes() == value.sizes() &&
         size_of(key, 'B') == batch && heads <= kMostHeads && heads % size_of(key, 'N') == 0 &&
         std::max(queries, keys) <= kLongestSequence && (!is_packed() || fits_packed());
}

bool Flash::is_installed(bool for_packed, bool by_token) {
  if (!for_packed) return FlashAttentionScore.exists() && FlashAttentionScoreGrad.exists();
  return by_token
             ? FlashAttentionVarLenScoreV4.exists() && FlashAttentionUnpaddingScoreGradV4.exists()
             : FlashAttentionVarLenScore.exists() && FlashAttentionUnpaddingScoreGrad.exists();
}

// The vendor has nothing for tokens outside all sequences, or for queries that see no key.
bool Flash::fits_packed() const {
  if (query_ends.empty() || query_ends.back() != query.size(0) || key_ends.back() != key.size(0) ||
      (mask.defined() && sparse_mode != kCausal && sparse_mode != kCausalFromEnd)) {
    return false;
  }
  for (size_t i = 0; i < query_ends.size(); ++i) {
    const int64_t queries = length_of(query_ends, i), keys = length_of(key_ends, i);
    if (queries < 1 || keys < (sparse_mode == kCausalFromEnd ? queries : 1)) return false;
  }
  return true;
}

at::DimVector Flash::statistics_sizes() const {
  const auto [batch, heads, queries, keys] = scores_sizes();
  if (is_packed()) return {queries, heads, kCopiesOfStatistics};
  return {batch, heads, queries, kCopiesOfStatistics};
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
  int64_t scores = is_packed() ? 0 : c10::multiply_integers(scores_sizes());
  for (size_t i = 0; i < query_ends.size(); ++i) {
    scores += size_of(query, 'N') * length_of(query_ends, i) * length_of(key_ends, i);
  }
  const auto bytes = static_cast<int64_t>(round_up(scores, 128) / 8);
  const Tensor bits = fresh(query, {bytes}, at::kByte);
  DropoutGenMask(Ints(scores), 1 - keep, dropout.seed, dropout.offset, bits);
  return bits;
}

void Flash::for_each_part(c10::function_ref<void(const Flash&, Slice, Slice)> launch) const {
  const auto whole = [](In tensor) { return tensor; };
  if (query_ends.size() <= kMostSequences) return launch(*this, whole, whole);
  for (size_t first = 0; first < query_ends.size(); first += kMostSequences) {
    const size_t end = std::min(first + kMostSequences, query_ends.size());
    const auto cut = [&](const std::vector<int64_t>& ends, std::vector<int64_t>& own) {
      const int64_t start = ends[first] - length_of(ends, first);
      own.assign(ends.begin() + first, ends.begin() + end);
      for (int64_t& each : own) each -= start;
      return [start, length = own.back()](In tensor) { return tensor.narrow(0, start, length); };
    };
    Flash part = *this;
    const auto queries = cut(query_ends, part.query_ends), keys = cut(key_ends, part.key_ends);
    part.query = queries(query), part.key = keys(key), part.value = keys(value);
    part.dropout.seed += first;
    launch(part, queries, keys);
  }
}

std::array<Tensor, 3> Flash::forward() const {
  const Tensor max = fresh(query, statistics_sizes(), at::kFloat), sum = fresh(max);
  const Tensor out = fresh(query);
  for_each_part([&](const Flash& part, Slice queries, Slice) {
    const auto with_ends = [&](const auto&... ends) {
      return [&](const auto& kernel, const auto&... softmax_layout) {
        kernel(part.query, part.key, part.value, Tensor(), part.dropout_mask(), Tensor(),
               vendor_mask(), std::nullopt, ends..., scale, keep, before, after,
               size_of(query, 'N'), layout.c_str(), has_blind_rows ? kCareForBlindRows : 0,
               sparse_mode, softmax_layout..., queries(max), queries(sum), fresh(query, {0}),
               queries(out));
      };
    };
    if (!is_packed()) return with_ends()(FlashAttentionScore);
    const auto launch = with_ends(part.query_ends, part.key_ends);
    by_token ? launch(FlashAttentionVarLenScoreV4, kStatisticsByToken)
             : launch(FlashAttentionVarLenScore);
  });
  return {out, max, sum};
}

std::array<Tensor, 3> Flash::backward(In grad, In out, In max, In sum) const {
  const auto statistic = [&](In given) {
    return given.to(at::kFloat).expand(statistics_sizes()).contiguous();
  };
  const Tensor dquery = fresh(query), dkey = fresh(key), dvalue = fresh(value);
  for_each_part([&](const Flash& part, Slice queries, Slice keys) {
    const auto with_ends = [&](const auto&... ends) {
      return [&](const auto& kernel, const auto&... softmax_layout) {
        kernel(part.query, part.key, part.value, queries(grad).to(query.scalar_type()), Tensor(),
               part.dropout_mask(), Tensor(), vendor_mask(), queries(statistic(max)),
               queries(statistic(sum)), Tensor(), queries(out).to(query.scalar_type()),
               std::nullopt, ends..., scale, keep, before, after, size_of(query, 'N'),
               layout.c_str(), has_blind_rows ? kCareForBlindRows : 0, sparse_mode, queries(dquery),
               keys(dkey), keys(dvalue), fresh(query, {0}), softmax_layout...);
      };
    };
    if (!is_packed()) return with_ends()(FlashAttentionScoreGrad);
    const auto launch = with_ends(part.query_ends, part.key_ends);
    by_token ? launch(FlashAttentionUnpaddingScoreGradV4, kStatisticsByToken)
             : launch(FlashAttentionUnpaddingScoreGrad);
  });
  return {dquery, dkey, dvalue};
}

}  // namespace npu::ops::aclnn
