// One call of the vendor's attention kernels.
#pragma once

#include "core/generator.h"
#include "ops/cann/call.h"

namespace npu::ops::aclnn {

struct Flash {
  enum SparseMode : int64_t { kBand = 0, kWholeMask = 1, kCausal = 2, kCausalFromEnd = 3 };
  static constexpr int64_t kUnlimited = INT32_MAX;

  Flash(Tensor query, Tensor key, Tensor value, std::string layout, int64_t head_size);

  // Whether the sizes agree and are within the vendor's limits.
  bool fits() const;
  // Whether the installed CANN has the kernels. Both passes must take one path, or dropout's masks
  // would differ.
  static bool is_installed(bool for_packed, bool by_token = false);
  bool is_packed() const { return layout == "TND"; }
  // Batch entries, heads, queries and keys. Packed sequences count as one entry.
  std::array<int64_t, 4> scores_sizes() const;
  // The result, and softmax's maxima and sums, each of those eight times over.
  std::array<Tensor, 3> forward() const;
  std::array<Tensor, 3> backward(In grad, In out, In max, In sum) const;

  Tensor query, key, value;
  std::string layout;
  int64_t head_size;
  std::vector<int64_t> query_ends, key_ends;  // Of packed sequences, in the layout TND.
  bool by_token = false;  // Whether their statistics lie as (T, N), not sequence after sequence.
  double scale = 1;
  Tensor mask;  // True where a key is hidden.
  int64_t sparse_mode = kBand;
  int64_t before = kUnlimited, after = kUnlimited;
  bool has_blind_rows = false;  // Whether a query may see no key.
  double keep = 1;
  RandomPosition dropout{};

 private:
  int64_t size_of(In tensor, char dim) const;
  bool fits_packed() const;
  // Calls `launch` for each run of packed sequences that the vendor takes at once, or else for the
  // whole. The slices cut a tensor like the query, or like the key, to that part.
  using Slice = c10::function_ref<Tensor(In)>;
  void for_each_part(c10::function_ref<void(const Flash&, Slice queries, Slice keys)> launch) const;
  at::DimVector statistics_sizes() const;
  Tensor vendor_mask() const;
  Tensor dropout_mask() const;
};

}  // namespace npu::ops::aclnn
