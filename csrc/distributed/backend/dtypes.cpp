#include "distributed/backend/dtypes.h"

#include <array>

namespace npu::hccl {
namespace {

using driver::Arithmetic;

Arithmetic arithmetic_of(c10::ScalarType type) {
  switch (type) {
    case c10::kBool:
      return Arithmetic::kBool;
    case c10::kChar:
      return Arithmetic::kInt8;
    case c10::kByte:
      return Arithmetic::kUInt8;
    case c10::kShort:
      return Arithmetic::kInt16;
    case c10::kUInt16:
      return Arithmetic::kUInt16;
    case c10::kInt:
      return Arithmetic::kInt32;
    case c10::kUInt32:
      return Arithmetic::kUInt32;
    case c10::kLong:
      return Arithmetic::kInt64;
    case c10::kUInt64:
      return Arithmetic::kUInt64;
    case c10::kHalf:
      return Arithmetic::kFloat16;
    case c10::kBFloat16:
      return Arithmetic::kBFloat16;
    case c10::kFloat:
      return Arithmetic::kFloat32;
    case c10::kDouble:
      return Arithmetic::kFloat64;
    case c10::kComplexFloat:
      return Arithmetic::kComplex64;
    case c10::kComplexDouble:
      return Arithmetic::kComplex128;
    default:
      return Arithmetic::kOpaque;
  }
}

}  // namespace

const driver::DType& dtype_of(c10::ScalarType type) {
  static const auto table = [] {
    std::array<driver::DType, c10::NumScalarTypes> all;
    for (size_t i = 0; i < static_cast<size_t>(c10::ScalarType::Undefined); ++i) {
      const auto each = static_cast<c10::ScalarType>(i);
      all[i] = {c10::getDtypeNames(each).first, static_cast<uint8_t>(c10::elementSize(each)),
                arithmetic_of(each)};
    }
    return all;
  }();
  return table[static_cast<size_t>(type)];
}

}  // namespace npu::hccl
