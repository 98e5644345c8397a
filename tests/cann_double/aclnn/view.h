// Tensors as kernels see them. A kernel reads its inputs whole, computes in double or int64, and
// writes its outputs whole, so strides, types and aliasing are dealt with here alone.
#pragma once

#include <initializer_list>
#include <vector>

#include "core/call.h"
#include "core/numbers.h"

#define EXPECT(condition, ...) REQUIRE(condition, ::fake::kBadArgument, __VA_ARGS__)

namespace fake {

using Reals = std::vector<double>;
using Integers = std::vector<i64>;

// Negative indices count from the end.
struct Shape {
  Shape() = default;
  Shape(std::initializer_list<i64> values);
  i64& operator[](int i) { return at[i < 0 ? i + rank : i]; }
  i64 operator[](int i) const { return at[i < 0 ? i + rank : i]; }
  bool operator==(const Shape& other) const;
  void push(i64 value);
  Shape part(int from, int to) const;
  Shape operator+(const Shape& tail) const;
  i64 count() const;

  int rank = 0;
  i64 at[10] = {};
};
Shape broadcast(const Shape& a, const Shape& b);
std::string text_of(const Shape& shape);

// The numbering of aclFormat.
enum Format : int {
  kNCHW = 0,
  kNHWC = 1,
  kND = 2,
  kNDHWC = 27,
  kNCDHW = 30,
  kNC = 35,
  kNCL = 47,
};
const char* name_of(Format layout);  // Null for any other.

// A tensor, a scalar, or neither where an optional argument was null.
struct View {
  explicit operator bool() const { return size_of(type) != 0; }
  int rank() const { return sizes.rank; }
  i64 count() const { return sizes.count(); }
  int axis(i64 dim) const;  // Checked, and counted from the front.
  View expand(const Shape& to) const;
  View narrow(int axis, i64 start, i64 length) const;
  View move_to_end(int axis) const;
  View with_axis(int axis) const;  // Inserts one of size 1.
  View as_real() const;            // Of complex64: fp32, with the two parts along a last axis.
  bool is_contiguous() const;
  double number() const;  // The first element.

  Type type = Type(-1);
  Shape sizes;
  Shape strides;
  char* data = nullptr;
  bool is_scalar = false;
  bool promotes = true;
  alignas(8) char scalar[16] = {};
  Format layout = kND;
  Handle descriptor = nullptr;
};
using Views = std::vector<View>;

// In row-major order. Reading a view that is absent gives nothing, and writing one does nothing.
Reals read(const View& from);
Integers read_integers(const View& from);
void write(const View& to, const Reals& values);
void write(const View& to, const Integers& values);
void read_bytes(const View& from, char* to);
void write_bytes(const View& to, const char* from);
// Broadcasts and converts.
void copy(const View& to, const View& from);
void round_to(Type type, Reals& values);
void round_to(Type type, Integers& values);
// Every math type but 0 gives up the precision of fp32: 2 for fp16, the others for HF32.
void round_for_cube(Type type, int math, Reals& values);
// Adds up `values`, of shape `from`, over the axes along which `to` would be broadcast.
Reals sum_to(const Reals& values, const Shape& from, const Shape& to);

// Sets of types.
using Types = u64;
template <class... More>
constexpr Types types(More... each) {
  return ((Types{1} << each) | ...);
}
constexpr Types kFloats = types(kF32, kF16, kBF16);
constexpr Types kIndices = types(kI32, kI64);
constexpr Types kNumbers = kFloats | kIndices | types(kF64, kI8, kU8, kI16);
constexpr Types kUsual = kNumbers | types(kBool);
constexpr Types kConvertible = kUsual | types(kU16, kU32, kU64);

// Each passes over views that are absent.
void expect_types(Types allowed, std::initializer_list<View> views);
void expect_shape(const Shape& shape, std::initializer_list<View> views);
// The first is fp32, fp16 or bf16, and the others have its type and shape.
void expect_alike(std::initializer_list<View> views);
Type promote(Type a, Type b);
void expect_castable(Type from, Type to);
bool is_950();

struct Matrix {
  Matrix transposed() const { return {data, columns, rows, column_stride, row_stride}; }
  const double* data;
  i64 rows, columns, row_stride, column_stride = 1;
};
// Adds the product, computed in fp32, to the row-major matrix at `out`.
void add_product(const Matrix& a, const Matrix& b, double* out);

}  // namespace fake
