// Every instruction set that this processor has, against the portable kernel and against
// arithmetic.
#include "driver/host/collectives/reduce.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <utility>

#include "check.h"
#include "driver/host/collectives/copy.h"

namespace npu::test {
namespace {

using driver::Arithmetic;
using driver::Reduction;

// From the definition of the format.
double decode_half(uint16_t bits, int fraction_bits) {
  const int top = (1 << (15 - fraction_bits)) - 1, bias = top / 2;
  const int exponent = (bits & 0x7fff) >> fraction_bits,
            fraction = bits & ((1 << fraction_bits) - 1);
  const double magnitude = exponent == top
                               ? (fraction ? NAN : INFINITY)
                               : std::ldexp(fraction + (exponent ? 1 << fraction_bits : 0),
                                            std::max(exponent, 1) - bias - fraction_bits);
  return bits & 0x8000 ? -magnitude : magnitude;
}

template <typename To, typename From>
std::vector<To> convert_all(const host::ReduceKernel& kernel, Arithmetic half,
                            const std::vector<From>& values) {
  std::vector<To> converted(values.size());
  const void* source = values.data();
  kernel.run({.arithmetic = half,
              .reduction = Reduction::kSum,
              .sources = &source,
              .source_count = 1,
              .destination = converted.data(),
              .count = values.size(),
              .wide_sources = sizeof(From) == 4,
              .wide_destination = sizeof(To) == 4});
  return converted;
}

}  // namespace

TEST(every_half_widens_exactly_and_rounds_to_nearest_even) {
  std::vector<uint16_t> halves(1 << 16);
  for (size_t bits = 0; bits < halves.size(); ++bits) halves[bits] = bits;
  for (const auto& kernel : host::reduce_kernels()) {
    for (auto [half, fraction_bits] :
         {std::pair(Arithmetic::kFloat16, 10), {Arithmetic::kBFloat16, 7}}) {
      const auto widened = convert_all<float>(kernel, half, halves);
      std::vector<float> probes{NAN, INFINITY, -INFINITY, 3.4e38f};
      const uint16_t infinity = 0x7fff & ~((1 << fraction_bits) - 1);
      std::vector<uint16_t> expected{0, infinity, uint16_t(infinity | 0x8000), infinity};
      for (uint16_t bits : halves) {
        const double value = decode_half(bits, fraction_bits);
        check(std::isnan(value) ? std::isnan(widened[bits]) : widened[bits] == value);
        const double next = decode_half(bits + 1, fraction_bits);
        if (!std::isfinite(value) || !std::isfinite(next)) continue;
        const auto middle = static_cast<float>((value + next) / 2);
        probes.insert(probes.end(), {float(value), std::nextafterf(middle, value), middle,
                                     std::nextafterf(middle, next)});
        expected.insert(expected.end(),
                        {bits, bits, uint16_t(bits + bits % 2), uint16_t(bits + 1)});
      }
      auto narrowed = convert_all<uint16_t>(kernel, half, probes);
      check(std::isnan(decode_half(std::exchange(narrowed[0], 0), fraction_bits)));
      check(narrowed == expected);
    }
  }
}

TEST(every_instruction_set_gives_the_same_bits) {
  const auto kernels = host::reduce_kernels();
  std::mt19937 random(1);
  constexpr size_t kCount = 777, kRoom = 16 * kCount;
  std::vector<uint8_t> inputs(3 * kRoom);
  // No byte has its second bit set, which keeps every float finite: NaNs may differ in payload.
  for (uint8_t& byte : inputs) byte = random() & 0xbf;
  const void* sources[] = {&inputs[0], &inputs[kRoom], &inputs[2 * kRoom]};
  const double scales[] = {0.3, -1.7, 1e-3};
  for (int type = 0; type <= static_cast<int>(Arithmetic::kComplex128); ++type) {
    for (int op = 0; op <= static_cast<int>(Reduction::kScaledSum); ++op) {
      host::ReduceJob job{Arithmetic(type), Reduction(op), sources, 3, nullptr, kCount};
      if (!host::can_reduce(job.arithmetic, job.reduction)) continue;
      if (job.reduction == Reduction::kScaledSum) job.scales = scales;
      if (job.reduction == Reduction::kAverage) job.divisor = 3;
      std::vector<std::vector<uint8_t>> results;
      for (const auto& kernel : kernels) {
        job.destination = results.emplace_back(kRoom).data();
        kernel.run(job);
        check(results.back() == results.front() && results.back() != std::vector<uint8_t>(kRoom));
      }
    }
  }
}

TEST(any_number_of_sources_are_added_in_their_order_also_in_place) {
  constexpr size_t kCount = 9001;  // More than two tiles, and no whole blocks.
  std::mt19937 random(3);
  for (const auto& kernel : host::reduce_kernels()) {
    for (const int count : {1, 4, 5, 8, 9, 16}) {
      std::vector<std::vector<float>> inputs(count, std::vector<float>(kCount));
      std::vector<const void*> sources;
      std::vector<float> expected(kCount);
      for (std::vector<float>& input : inputs) {
        std::ranges::generate(input, [&] { return std::normal_distribution<float>()(random); });
        std::ranges::transform(expected, input, expected.begin(), std::plus());
        sources.push_back(input.data());
      }
      for (float& sum : expected) sum /= count;
      kernel.run({Arithmetic::kFloat32, Reduction::kAverage, sources.data(), count,
                  inputs.back().data(), kCount, nullptr, count});
      check(inputs.back() == expected);
    }
  }
}

TEST(a_copy_that_bypasses_the_cache_keeps_to_its_bytes) {
  std::vector<uint8_t> source(200'000);
  std::ranges::generate(source, std::mt19937(2));
  for (size_t offset : {0, 1, 33, 64}) {
    for (size_t bytes : {0, 5, 65'536, 131'101}) {
      std::vector<uint8_t> actual(source.size()), expected(source.size());
      host::copy_part(&actual[offset], &source[7], bytes, /*footprint=*/SIZE_MAX);
      std::memcpy(&expected[offset], &source[7], bytes);
      check(actual == expected);
    }
  }
}

TEST(a_nan_wins_a_minimum_or_maximum_from_either_side) {
  const std::vector<float> numbers(100, 1), nans(100, NAN);
  for (const auto& kernel : host::reduce_kernels()) {
    for (Reduction op : {Reduction::kMin, Reduction::kMax}) {
      for (bool nan_first : {false, true}) {
        const void* sources[] = {numbers.data(), nans.data(), numbers.data()};
        std::vector<float> result(100);
        kernel.run(
            {Arithmetic::kFloat32, op, sources + nan_first, 2, result.data(), result.size()});
        check(std::isnan(result.front()) && std::isnan(result.back()));
      }
    }
  }
}

}  // namespace npu::test
