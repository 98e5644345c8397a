#include "aclnn/view.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/device.h"

namespace fake {
namespace {

// The view as runs of `length` elements that lie `stride` apart, as few and long as can be.
struct Runs {
  explicit Runs(const View& view) : left(view ? view.count() : 0), item(size_of(view.type)) {
    start = view.is_scalar ? const_cast<char*>(view.scalar) : view.data;
    for (outer = view.rank(); outer > 0; --outer) {
      i64 size = view.sizes[outer - 1], step = view.strides[outer - 1];
      if (length == 1) stride = step;
      if (size != 1 && step != stride * length) break;
      length *= size;
    }
    sizes = view.sizes;
    strides = view.strides;
  }

  void next() {
    left -= length;
    done += length;
    for (int i = outer - 1; i >= 0; --i) {
      start += strides[i] * item;
      if (++index[i] < sizes[i]) return;
      start -= sizes[i] * strides[i] * item;
      index[i] = 0;
    }
  }

  i64 left, item, done = 0, length = 1, stride = 1;
  char* start;
  int outer;
  Shape sizes, strides, index;
};

template <class T>
std::vector<T> read_as(const View& from) {
  Runs run(from);
  std::vector<T> values(run.left);
  for (; run.left; run.next())
    load(from.type, run.start, run.stride, run.length, &values[run.done]);
  return values;
}

template <class T>
void write_as(const View& to, const std::vector<T>& values) {
  for (Runs run(to); run.left; run.next())
    store(to.type, run.start, run.stride, run.length, &values[run.done]);
}

template <class T>
void round_as(Type type, std::vector<T>& values) {
  std::string bytes(values.size() * size_of(type), 0);
  store(type, bytes.data(), 1, values.size(), values.data());
  load(type, bytes.data(), 1, values.size(), values.data());
}

void copy_items(char* to, i64 to_stride, const char* from, i64 from_stride, i64 count, i64 item) {
  if (to_stride == 1 && from_stride == 1) return void(memcpy(to, from, count * item));
  for (i64 i = 0; i < count; ++i)
    memcpy(to + i * to_stride * item, from + i * from_stride * item, item);
}

Reals saturated(Type type, Reals values) {
  double largest = type == kF16 ? 65504 : type == kBF16 ? 0x1.fep127 : 0x1.fffffep127;
  for (double& value : values) {
    if (std::abs(value) <= largest) continue;
    value = std::isnan(value) ? 0 : std::copysign(largest, value);
    self().overflowed = true;
  }
  return values;
}

}  // namespace

Shape::Shape(std::initializer_list<i64> values) {
  for (i64 value : values) push(value);
}

bool Shape::operator==(const Shape& other) const {
  return rank == other.rank && std::equal(at, at + rank, other.at);
}

void Shape::push(i64 value) {
  EXPECT(rank < std::ssize(at), "there are too many dimensions");
  at[rank++] = value;
}

Shape Shape::part(int from, int to) const {
  Shape result;
  while (from < to) result.push(at[from++]);
  return result;
}

Shape Shape::operator+(const Shape& tail) const {
  Shape result = *this;
  for (int i = 0; i < tail.rank; ++i) result.push(tail[i]);
  return result;
}

i64 Shape::count() const {
  i64 product = 1;
  for (int i = 0; i < rank; ++i) product *= at[i];
  return product;
}

Shape broadcast(const Shape& a, const Shape& b) {
  if (a.rank < b.rank) return broadcast(b, a);
  Shape result = a;
  for (int i = -b.rank; i < 0; ++i) {
    EXPECT(a[i] == b[i] || a[i] == 1 || b[i] == 1, "%s and %s do not broadcast", text_of(a).c_str(),
           text_of(b).c_str());
    if (a[i] == 1) result[i] = b[i];
  }
  return result;
}

std::string text_of(const Shape& shape) {
  std::string text;
  for (int i = 0; i < shape.rank; ++i) text += format(i ? ", %ld" : "%ld", shape[i]);
  return "[" + text + "]";
}

const char* name_of(Format layout) {
  constexpr std::pair<Format, const char*> kNames[] = {
      {kND, "ND"},     {kNC, "NC"},       {kNCL, "NCL"},    {kNCHW, "NCHW"},
      {kNHWC, "NHWC"}, {kNCDHW, "NCDHW"}, {kNDHWC, "NDHWC"}};
  for (auto [known, name] : kNames) {
    if (known == layout) return name;
  }
  return nullptr;
}

int View::axis(i64 dim) const {
  int limit = std::max(rank(), 1);
  EXPECT(dim >= -limit && dim < limit, "there is no dimension %ld of %d", dim, rank());
  return dim < 0 ? dim + limit : dim;
}

View View::expand(const Shape& to) const {
  EXPECT(broadcast(sizes, to) == to, "%s does not broadcast to %s", text_of(sizes).c_str(),
         text_of(to).c_str());
  View result = *this;
  result.sizes = result.strides = to;
  for (int i = -to.rank; i < 0; ++i)
    result.strides[i] = i >= -rank() && sizes[i] == to[i] ? strides[i] : 0;
  return result;
}

View View::narrow(int axis, i64 start, i64 length) const {
  View result = *this;
  result.sizes[axis] = length;
  if (data) result.data += start * strides[axis] * size_of(type);
  return result;
}

View View::move_to_end(int axis) const {
  if (rank() == 0) return with_axis(0);
  View result = *this;
  for (Shape* shape : {&result.sizes, &result.strides})
    std::rotate(shape->at + axis, shape->at + axis + 1, shape->at + rank());
  return result;
}

View View::with_axis(int axis) const {
  View result = *this;
  for (Shape* shape : {&result.sizes, &result.strides})
    *shape = shape->part(0, axis) + Shape{1} + shape->part(axis, rank());
  return result;
}

View View::as_real() const {
  View result = with_axis(rank());
  result.type = kF32;
  result.sizes[-1] = 2;
  for (int i = 0; i < rank(); ++i) result.strides[i] *= 2;
  return result;
}

bool View::is_contiguous() const {
  Runs run(*this);
  return run.left <= 1 || (run.length == run.left && run.stride == 1);
}

double View::number() const {
  double value;
  load(type, Runs(*this).start, 1, 1, &value);
  return value;
}

Reals read(const View& from) {
  return read_as<double>(from);
}

Integers read_integers(const View& from) {
  return read_as<i64>(from);
}

void write(const View& to, const Reals& values) {
  if (self().saturates && is_float(to.type) && to.type != kF64)
    return write_as(to, saturated(to.type, values));
  write_as(to, values);
}

void write(const View& to, const Integers& values) {
  write_as(to, values);
}

void read_bytes(const View& from, char* to) {
  for (Runs run(from); run.left; run.next())
    copy_items(to + run.done * run.item, 1, run.start, run.stride, run.length, run.item);
}

void write_bytes(const View& to, const char* from) {
  for (Runs run(to); run.left; run.next())
    copy_items(run.start, run.stride, from + run.done * run.item, 1, run.length, run.item);
}

void copy(const View& to, const View& from) {
  View source = from.expand(to.sizes);
  if (to.type != from.type)
    return is_float(from.type) ? write(to, read(source)) : write(to, read_integers(source));
  std::string bytes(to.count() * size_of(to.type), 0);
  read_bytes(source, bytes.data());
  write_bytes(to, bytes.data());
}

void round_to(Type type, Reals& values) {
  round_as(type, values);
}

void round_to(Type type, Integers& values) {
  round_as(type, values);
}

void round_for_cube(Type type, int math, Reals& values) {
  if (type != kF32 || math == 0) return;
  if (math == 2) return round_to(kF16, values);
  for (double& value : values) {
    if (value == value)
      value = std::bit_cast<float>((std::bit_cast<u32>(float(value)) + 0x1000) & ~0x1fffu);
  }
}

Reals sum_to(const Reals& values, const Shape& from, const Shape& to) {
  Reals sums(to.count());
  View view{kF64, to, to, reinterpret_cast<char*>(sums.data())};
  for (int i = 0; i < to.rank; ++i) view.strides[i] = to.part(i + 1, to.rank).count();
  for (Runs run(view.expand(from)); run.left; run.next()) {
    for (i64 i = 0; i < run.length; ++i)
      reinterpret_cast<double*>(run.start)[i * run.stride] += values[run.done + i];
  }
  return sums;
}

void expect_types(Types allowed, std::initializer_list<View> views) {
  if (machine().is_first_generation) allowed &= ~types(kBF16);
  for (auto& view : views)
    EXPECT(!view || allowed >> view.type & 1, "%s is not supported here", name_of(view.type));
}

void expect_shape(const Shape& shape, std::initializer_list<View> views) {
  for (auto& view : views) {
    EXPECT(!view || view.sizes == shape, "a tensor has the shape %s and not %s",
           text_of(view.sizes).c_str(), text_of(shape).c_str());
  }
}

void expect_alike(std::initializer_list<View> views) {
  expect_types(kFloats & types(views.begin()->type), views);
  expect_shape(views.begin()->sizes, views);
}

bool is_950() {
  return machine().is_950;
}

Type promote(Type a, Type b) {
  if (a == b || b == kBool) return a;
  if (a == kBool) return b;
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  if (size_of(a) == size_of(b)) return is_float(a) ? kF32 : kI16;
  return size_of(a) > size_of(b) ? a : b;
}

void expect_castable(Type from, Type to) {
  EXPECT(is_float(to) || (!is_float(from) && (to != kBool || from == kBool)),
         "%s cannot be cast to %s", name_of(from), name_of(to));
}

void add_product(const Matrix& a, const Matrix& b, double* out) {
  using Four = float __attribute__((vector_size(16)));
  // Tiles of 4 by 8 results stay in registers. Both sides are packed to be read in order.
  i64 depth = a.columns, tiles = (b.columns + 7) / 8;
  auto right = std::make_unique<Four[]>(tiles * depth * 2);
  auto left = std::make_unique<Four[]>(depth * 4);
  for (i64 k = 0; k < depth; ++k) {
    for (i64 j = 0; j < b.columns; ++j) {
      right[((j >> 3) * depth + k) * 2 + (j >> 2 & 1)][j & 3] =
          b.data[k * b.row_stride + j * b.column_stride];
    }
  }
  for (i64 row = 0; row < a.rows; row += 4) {
    i64 height = std::min<i64>(4, a.rows - row);
    for (i64 i = 0; i < height; ++i) {
      for (i64 k = 0; k < depth; ++k) {
        float value = a.data[(row + i) * a.row_stride + k * a.column_stride];
        left[k * 4 + i] = Four{value, value, value, value};
      }
    }
    for (i64 tile = 0; tile < tiles; ++tile) {
      Four sums[8] = {};
      for (i64 k = 0; k < depth; ++k) {
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i)
          sums[i] += left[k * 4 + i / 2] * right[(tile * depth + k) * 2 + i % 2];
      }
      float results[4][8];
      memcpy(results, sums, sizeof results);
      for (i64 i = 0; i < height; ++i) {
        for (i64 j = 0; j < 8 && tile * 8 + j < b.columns; ++j)
          out[(row + i) * b.columns + tile * 8 + j] += results[i][j];
      }
    }
  }
}

}  // namespace fake
