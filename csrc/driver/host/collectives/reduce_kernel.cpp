// Compiled once per instruction set, with REDUCE_KERNEL naming the entry point. It calls no inline
// function of the standard library: the linker could hand that copy to a processor without AVX.
#include <cstdint>
#include <type_traits>

#include "driver/host/collectives/reduce.h"

#if defined(__F16C__)
#include <immintrin.h>
#endif

namespace npu::host {
namespace {

using driver::Arithmetic;
using driver::Reduction;

constexpr size_t kLine = 64, kPrefetchBytes = 2048, kBlockBytes = 256;
// Memory is slower with more streams than these. A tile stays in the first cache between passes.
constexpr int kSourcesAtOnce = 4;
constexpr size_t kTileBytes = 16 << 10;

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <typename T>
struct Complex {
  T real, imaginary;
  Complex operator*(Complex other) const {
    return {real * other.real - imaginary * other.imaginary,
            real * other.imaginary + imaginary * other.real};
  }
};

template <typename T>
void convert(T& to, T from) {
  to = from;
}

void convert(float& to, BFloat16 from) {
  to = __builtin_bit_cast(float, uint32_t{from.bits} << 16);
}

void convert(BFloat16& to, float from) {
  const auto bits = __builtin_bit_cast(uint32_t, from);
  const uint32_t to_nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  to.bits = static_cast<uint16_t>(from != from ? 0x7fc0 : to_nearest_even);
}

// Both fp16 conversions let the floating-point unit do the work: a product by a power of two
// moves the exponent, and a sum with a large number rounds away the low bits.
void convert(float& to, Float16 from) {
  const uint32_t magnitude = (from.bits & 0x7fffu) << 13;
  const float finite = __builtin_bit_cast(float, magnitude) * 0x1p112f;
  const uint32_t special = magnitude >= 0x0f800000 ? 0x7f800000 : 0;
  const uint32_t sign = (from.bits & 0x8000u) << 16;
  to = __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, finite) | special | sign);
}

void convert(Float16& to, float from) {
  const auto bits = __builtin_bit_cast(uint32_t, from);
  const uint32_t magnitude = bits & 0x7fffffff;
  const uint32_t normal = (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const uint32_t tiny = __builtin_bit_cast(uint32_t, __builtin_fabsf(from) + 0.5f) & 0x7ff;
  const uint32_t rounded = magnitude > 0x7f800000    ? 0x7e00
                           : magnitude >= 0x47800000 ? 0x7c00
                           : magnitude < 0x38800000  ? tiny
                                                     : normal;
  to.bits = static_cast<uint16_t>(rounded | ((bits >> 16) & 0x8000));
}

template <size_t kCount, typename To, typename From>
[[gnu::always_inline]] inline void convert_block(To* to, const From* from) {
#if defined(__AVX512F__)
  // As wide as the sums, since a load cannot take its bytes from two stores that are under way.
  constexpr __mmask16 kAll = 0xffff;
  if constexpr (kCount % 16 == 0 && std::is_same_v<From, Float16>) {
    for (size_t i = 0; i < kCount; i += 16)
      _mm512_storeu_ps(to + i,
                       _mm512_maskz_cvtph_ps(
                           kAll, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i))));
    return;
  }
  if constexpr (kCount % 16 == 0 && std::is_same_v<To, Float16>) {
    for (size_t i = 0; i < kCount; i += 16) {
      const __m512 values = _mm512_loadu_ps(from + i);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i),
                          _mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT));
    }
    return;
  }
#elif defined(__F16C__)
  if constexpr (kCount % 8 == 0 && std::is_same_v<From, Float16>) {
    for (size_t i = 0; i < kCount; i += 8) {
      const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i));
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(halves));
    }
    return;
  }
  if constexpr (kCount % 8 == 0 && std::is_same_v<To, Float16>) {
    for (size_t i = 0; i < kCount; i += 8) {
      const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
    return;
  }
#endif
  for (size_t i = 0; i < kCount; ++i) convert(to[i], from[i]);
}

// Integers are added and multiplied as unsigned, which wraps the way PyTorch's kernels do.
template <typename T>
auto wrapping(T value) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>(value);
  } else {
    return value;
  }
}

constexpr auto kSum = []<typename T>(T a, T b) { return T(wrapping(a) + wrapping(b)); };
constexpr auto kProduct = []<typename T>(T a, T b) { return T(wrapping(a) * wrapping(b)); };
// A NaN wins, as in torch.minimum and torch.maximum.
constexpr auto kMin = []<typename T>(T a, T b) { return (a < b) | (a != a) ? a : b; };
constexpr auto kMax = []<typename T>(T a, T b) { return (a > b) | (a != a) ? a : b; };
constexpr auto kOr = [](uint8_t a, uint8_t b) -> uint8_t { return (a | b) != 0; };
constexpr auto kAnd = [](uint8_t a, uint8_t b) -> uint8_t { return (a != 0) & (b != 0); };

// Some of the sources, for one tile. The passes before it have left their result in `partial`.
template <typename Wide>
struct Pass {
  int first, end;
  size_t tile;  // Its first element.
  Wide* partial;
};

// A block of fixed size stays in registers while each source is read once.
template <size_t kCount, bool kScales, typename In, typename Wide, typename Out, typename Combine>
[[gnu::always_inline]] inline void reduce_block(const ReduceJob& job, const Pass<Wide>& pass,
                                                size_t start, Combine combine) {
  const auto load = [&](Wide* block, int source) __attribute__((always_inline)) {
    const In* from = static_cast<const In*>(job.sources[source]) + start;
    // The processor's own prefetcher stops at the end of each page.
    for (size_t line = 0; line + kLine <= kCount * sizeof(In); line += kLine)
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + kPrefetchBytes + line));
    convert_block<kCount>(block, from);
    if constexpr (kScales) {
      for (size_t i = 0; i < kCount; ++i) block[i] *= static_cast<Wide>(job.scales[source]);
    }
  };
  Wide total[kCount];
  Wide* partial = pass.partial + (start - pass.tile);
  pass.first == 0 ? load(total, 0) : convert_block<kCount>(total, partial);
  for (int source = pass.first + (pass.first == 0); source < pass.end; ++source) {
    Wide next[kCount];
    load(next, source);
    for (size_t i = 0; i < kCount; ++i) total[i] = combine(total[i], next[i]);
  }
  if (pass.end < job.source_count) return convert_block<kCount>(partial, total);
  if constexpr (std::is_floating_point_v<Wide>) {
    if (job.divisor != 1) {
      for (size_t i = 0; i < kCount; ++i) total[i] /= static_cast<Wide>(job.divisor);
    }
  }
  convert_block<kCount>(static_cast<Out*>(job.destination) + start, total);
}

// The job is a copy, so that the compiler knows that no store changes it.
template <typename In, typename Wide = In, typename Out = In, bool kScales = false,
          typename Combine>
void reduce_all(const ReduceJob job, Combine combine) {
  constexpr size_t kBlock = kBlockBytes / sizeof(Wide), kTile = kTileBytes / sizeof(Wide);
  alignas(kLine) Wide partial[kTile];
  for (size_t tile = 0; tile < job.count; tile += kTile) {
    const size_t end = job.count - tile < kTile ? job.count : tile + kTile;
    for (int first = 0; first < job.source_count; first += kSourcesAtOnce) {
      const int left = job.source_count - first;
      const Pass<Wide> pass{first, first + (left < kSourcesAtOnce ? left : kSourcesAtOnce), tile,
                            partial};
      size_t start = tile;
      for (; start + kBlock <= end; start += kBlock)
        reduce_block<kBlock, kScales, In, Wide, Out>(job, pass, start, combine);
      for (; start < end; ++start)
        reduce_block<1, kScales, In, Wide, Out>(job, pass, start, combine);
    }
  }
}

template <typename In, typename Wide = In, typename Out = In>
void reduce_numbers(const ReduceJob& job) {
  switch (job.reduction) {
    case Reduction::kProduct:
      return reduce_all<In, Wide, Out>(job, kProduct);
    case Reduction::kMin:
      return reduce_all<In, Wide, Out>(job, kMin);
    case Reduction::kMax:
      return reduce_all<In, Wide, Out>(job, kMax);
    default:
      if constexpr (std::is_floating_point_v<Wide>) {
        if (job.scales != nullptr) return reduce_all<In, Wide, Out, true>(job, kSum);
      }
      return reduce_all<In, Wide, Out>(job, kSum);
  }
}

template <typename Half>
void reduce_halves(const ReduceJob& job) {
  if (job.wide_sources && job.wide_destination) return reduce_numbers<float>(job);
  if (job.wide_sources) return reduce_numbers<float, float, Half>(job);
  if (job.wide_destination) return reduce_numbers<Half, float, float>(job);
  reduce_numbers<Half, float, Half>(job);
}

template <typename Real>
void reduce_complex(ReduceJob job) {
  if (job.reduction == Reduction::kProduct) {
#if defined(__AVX512F__)
    return reduce_avx2(job);  // Here GCC 12 would fuse the multiply-adds, whatever it is told.
#else
    return reduce_all<Complex<Real>>(job, kProduct);
#endif
  }
  job.count *= 2;
  reduce_numbers<Real>(job);
}

void reduce_booleans(const ReduceJob& job) {
  const bool any = job.reduction == Reduction::kSum || job.reduction == Reduction::kMax;
  any ? reduce_all<uint8_t>(job, kOr) : reduce_all<uint8_t>(job, kAnd);
}

}  // namespace

void REDUCE_KERNEL(const ReduceJob& job) {
  switch (job.arithmetic) {
    case Arithmetic::kBool:
      return reduce_booleans(job);
    case Arithmetic::kInt8:
      return reduce_numbers<int8_t>(job);
    case Arithmetic::kUInt8:
      return reduce_numbers<uint8_t>(job);
    case Arithmetic::kInt16:
      return reduce_numbers<int16_t>(job);
    case Arithmetic::kUInt16:
      return reduce_numbers<uint16_t>(job);
    case Arithmetic::kInt32:
      return reduce_numbers<int32_t>(job);
    case Arithmetic::kUInt32:
      return reduce_numbers<uint32_t>(job);
    case Arithmetic::kInt64:
      return reduce_numbers<int64_t>(job);
    case Arithmetic::kUInt64:
      return reduce_numbers<uint64_t>(job);
    case Arithmetic::kFloat16:
      return reduce_halves<Float16>(job);
    case Arithmetic::kBFloat16:
      return reduce_halves<BFloat16>(job);
    case Arithmetic::kFloat32:
      return reduce_numbers<float>(job);
    case Arithmetic::kFloat64:
      return reduce_numbers<double>(job);
    case Arithmetic::kComplex64:
      return reduce_complex<float>(job);
    case Arithmetic::kComplex128:
      return reduce_complex<double>(job);
    case Arithmetic::kOpaque:
      __builtin_trap();  // can_reduce() refuses it.
  }
}

}  // namespace npu::host
