#include "core/numbers.h"

#include <bit>
#include <type_traits>

namespace fake {
namespace {

struct BFloat16 {
  explicit BFloat16(float value) {
    auto word = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits;
};

struct Half {
  explicit Half(float value) {
    auto word = std::bit_cast<uint32_t>(value);
    uint32_t magnitude = word & 0x7fffffff;
    if (magnitude >= 0x47800000) {
      bits = value != value ? 0x7e00 : 0x7c00;
    } else if (magnitude < 0x38800000) {
      // Adding a half leaves the subnormal, rounded, in the low bits.
      bits = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f);
    } else {
      bits = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    }
    bits |= word >> 16 & 0x8000;
  }
  operator float() const {
    uint32_t shifted = (bits & 0x7fffu) << 13;
    float magnitude = shifted >= 0x0f800000 ? std::bit_cast<float>(shifted | 0x7f800000)
                                            : std::bit_cast<float>(shifted) * 0x1p112f;
    return bits & 0x8000 ? -magnitude : magnitude;
  }
  uint16_t bits;
};

// Unlike bool, it may hold any byte.
struct Flag {
  explicit Flag(double value) : byte(value != 0) {}
  operator int() const { return byte != 0; }
  uint8_t byte;
};

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    double real = value;
    return static_cast<To>(real >= -0x1p63 && real < 0x1p63 ? static_cast<int64_t>(real)
                                                            : INT64_MIN);
  } else {
    return static_cast<To>(value);
  }
}

template <class Body>
void with_element(Type type, Body body) {
  switch (type) {
    case kF32:
      return body(float{});
    case kF64:
      return body(double{});
    case kF16:
      return body(Half(0));
    case kBF16:
      return body(BFloat16(0));
    case kBool:
      return body(Flag(0));
    case kI8:
      return body(int8_t{});
    case kU8:
      return body(uint8_t{});
    case kI16:
      return body(int16_t{});
    case kU16:
      return body(uint16_t{});
    case kI32:
      return body(int32_t{});
    case kU32:
      return body(uint32_t{});
    case kI64:
      return body(int64_t{});
    case kU64:
      return body(uint64_t{});
    default:
      __builtin_trap();  // Callers refuse the other types first.
  }
}

template <class T>
void reduce_as(char* total, const char* more, int64_t count, Type type, int op) {
  constexpr int64_t kBatch = 512;
  T a[kBatch], b[kBatch];
  for (int64_t done = 0; done < count; done += kBatch) {
    int64_t n = count - done < kBatch ? count - done : kBatch;
    load(type, total + done * size_of(type), 1, n, a);
    load(type, more + done * size_of(type), 1, n, b);
    for (int64_t i = 0; i < n; ++i) {
      if (op < 2) {
        a[i] = op == 0 ? a[i] + b[i] : a[i] * b[i];
        continue;
      }
      bool greater = type == kU64 ? uint64_t(b[i]) > uint64_t(a[i]) : b[i] > a[i];
      if (a[i] == a[i] && (b[i] != b[i] || greater == (op == 2))) a[i] = b[i];
    }
    store(type, total + done * size_of(type), 1, n, a);
  }
}

constexpr struct {
  Type type;
  int size;
  const char* name;
} kTypes[] = {
    {kF32, 4, "fp32"},  {kF16, 2, "fp16"},      {kBF16, 2, "bf16"},     {kI64, 8, "int64"},
    {kBool, 1, "bool"}, {kI8, 1, "int8"},       {kI32, 4, "int32"},     {kU8, 1, "uint8"},
    {kI16, 2, "int16"}, {kU16, 2, "uint16"},    {kU32, 4, "uint32"},    {kU64, 8, "uint64"},
    {kF64, 8, "fp64"},  {kC32, 4, "complex32"}, {kC64, 8, "complex64"}, {kC128, 16, "complex128"},
    {kE5M2, 1, "e5m2"}, {kE4M3, 1, "e4m3"},     {kE8M0, 1, "e8m0"},
};

}  // namespace

int size_of(Type type) {
  for (auto& entry : kTypes) {
    if (entry.type == type) return entry.size;
  }
  return 0;
}

const char* name_of(Type type) {
  for (auto& entry : kTypes) {
    if (entry.type == type) return entry.name;
  }
  return "an unknown type";
}

template <class T>
void load(Type type, const char* from, int64_t stride, int64_t count, T* to) {
  with_element(type, [=]<class Element>(Element) {
    auto* elements = reinterpret_cast<const Element*>(from);
    for (int64_t i = 0; i < count; ++i) to[i] = convert<T>(elements[i * stride]);
  });
}

template <class T>
void store(Type type, char* to, int64_t stride, int64_t count, const T* from) {
  with_element(type, [=]<class Element>(Element) {
    auto* elements = reinterpret_cast<Element*>(to);
    for (int64_t i = 0; i < count; ++i) elements[i * stride] = convert<Element>(from[i]);
  });
}

template void load(Type, const char*, int64_t, int64_t, double*);
template void load(Type, const char*, int64_t, int64_t, int64_t*);
template void store(Type, char*, int64_t, int64_t, const double*);
template void store(Type, char*, int64_t, int64_t, const int64_t*);

void reduce_into(char* total, const char* more, int64_t count, Type type, int op) {
  (is_float(type) ? reduce_as<double> : reduce_as<int64_t>)(total, more, count, type, op);
}

}  // namespace fake
