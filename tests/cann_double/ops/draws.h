// Random numbers are a hash of the seed, the offset and the element's place.
#pragma once

#include "core/call.h"

namespace fake {

inline u64 mix(u64 bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

struct Draws {
  Draws(u64 seed, u64 offset) : key(mix(mix(seed) ^ offset)) {}
  u64 bits(i64 i) const { return mix(key ^ mix(i)); }
  // In [0, 1), and exact in fp32.
  double operator[](i64 i) const { return (bits(i) >> 40) * 0x1p-24; }
  u64 key;
};

}  // namespace fake
