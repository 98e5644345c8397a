// Softmax and its gradient on a block of scores that has a row for each key and a column for each
// query. So every query has a lane of its own, and the compiler vectorises each innermost loop.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "ops/host/matrix_block.h"

// The loader picks the clone, before ThreadSanitizer is ready for the code that does so.
#if defined(__x86_64__) && __has_attribute(target_clones) && !defined(__SANITIZE_THREAD__)
#define NPU_VECTORIZED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define NPU_VECTORIZED
#endif

namespace npu::ops::attention {

using Lanes = std::array<float, kLanes>;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// `?:` may become a branch, which keeps its loop from being vectorised.
[[gnu::always_inline]] inline float select(bool condition, float if_true, float if_false) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return std::bit_cast<float>((std::bit_cast<uint32_t>(if_true) & mask) |
                              (std::bit_cast<uint32_t>(if_false) & ~mask));
}

// e^x = 2^n * e^r, with n whole and |r| <= ln(2) / 2. Unlike std::exp, it can be vectorised.
[[gnu::always_inline]] inline float exponential(float x) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves a whole number in the lowest bits.
  constexpr float kLog2E = 0x1.715476p0f, kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
  const float rounded = x * kLog2E + kRounder, n = rounded - kRounder;
  const float r = x - n * kLn2High - n * kLn2Low;
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * tail)));
  const float power = std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127) << 23);
  return select(x < -87, 0, select(x > 88, kInfinity, series * power));
}

// Turns scores into weights that are relative to the largest score so far, and brings the sums and
// the weighted values of earlier blocks to that scale too.
NPU_VECTORIZED static void update_softmax(Block& scores, float* __restrict maxima,
                                          float* __restrict sums, Block& mixed) {
  for (int64_t first = 0; first < scores.columns(); first += kLanes) {
    Lanes top, total{}, decay;
    for (int64_t i = 0; i < kLanes; ++i) top[i] = maxima[first + i];
    for (int64_t key = 0; key < scores.rows(); ++key) {
      const float* row = scores.row(key) + first;
      for (int64_t i = 0; i < kLanes; ++i) {
        top[i] = select((row[i] > top[i]) | std::isnan(row[i]), row[i], top[i]);
      }
    }
    for (int64_t key = 0; key < scores.rows(); ++key) {
      float* row = scores.row(key) + first;
      for (int64_t i = 0; i < kLanes; ++i) total[i] += row[i] = exponential(row[i] - top[i]);
    }
    for (int64_t i = 0; i < kLanes; ++i) {
      decay[i] = exponential(maxima[first + i] - top[i]);
      maxima[first + i] = top[i];
      sums[first + i] = sums[first + i] * decay[i] + total[i];
    }
    for (int64_t feature = 0; feature < mixed.rows(); ++feature) {
      float* row = mixed.row(feature) + first;
      for (int64_t i = 0; i < kLanes; ++i) row[i] *= decay[i];
    }
  }
}

// Turns scores into weights, and the weights' gradients into those of the scores before they were
// scaled. `means` has each query's weighted mean of the weights' gradients.
NPU_VECTORIZED static void softmax_backward(float* __restrict scores, float* __restrict gradients,
                                            int64_t keys, int64_t queries,
                                            const float* __restrict maxima,
                                            const float* __restrict inverse_sums,
                                            const float* __restrict means, float scale) {
  for (int64_t key = 0; key < keys; ++key, scores += queries, gradients += queries) {
    for (int64_t first = 0; first < queries; first += kLanes) {
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const int64_t i = first + lane;
        scores[i] = exponential(scores[i] - maxima[i]) * inverse_sums[i];
        gradients[i] = (gradients[i] - means[i]) * scores[i] * scale;
      }
    }
  }
}

NPU_VECTORIZED static void scale_columns(Block& block, const float* factors) {
  for (int64_t first = 0; first < block.columns(); first += kLanes) {
    Lanes factor;
    std::copy_n(factors + first, kLanes, factor.begin());
    for (int64_t index = 0; index < block.rows(); ++index) {
      float* row = block.row(index) + first;
      for (int64_t i = 0; i < kLanes; ++i) row[i] *= factor[i];
    }
  }
}

NPU_VECTORIZED static void add_column_products(const Block& a, const Block& b,
                                               float* __restrict sums) {
  for (int64_t index = 0; index < a.rows(); ++index) {
    for (int64_t first = 0; first < a.columns(); first += kLanes) {
      const float *left = a.row(index) + first, *right = b.row(index) + first;
      for (int64_t i = 0; i < kLanes; ++i) sums[first + i] += left[i] * right[i];
    }
  }
}

}  // namespace npu::ops::attention

#undef NPU_VECTORIZED
