// Element types, and their conversion to and from the two types that the double computes in.
#pragma once

#include <cstdint>

namespace fake {

// The numbering of aclDataType.
enum Type : int {
  kF32 = 0,
  kF16 = 1,
  kI8 = 2,
  kI32 = 3,
  kU8 = 4,
  kI16 = 6,
  kU16 = 7,
  kU32 = 8,
  kI64 = 9,
  kU64 = 10,
  kF64 = 11,
  kBool = 12,
  kC64 = 16,
  kC128 = 17,
  kBF16 = 27,
  kC32 = 33,
  kE5M2 = 35,
  kE4M3 = 36,
  kE8M0 = 37,
};

int size_of(Type type);  // 0 for a number that names no type.
const char* name_of(Type type);
constexpr bool is_float(Type type) {
  return type == kF32 || type == kF16 || type == kBF16 || type == kF64;
}

// `count` elements, `stride` elements apart in memory. T is double or int64_t.
template <class T>
void load(Type type, const char* from, int64_t stride, int64_t count, T* to);
template <class T>
void store(Type type, char* to, int64_t stride, int64_t count, const T* from);

// `op` is a HcclReduceOp. Every step is rounded to the type, as on a card.
void reduce_into(char* total, const char* more, int64_t count, Type type, int op);

}  // namespace fake
