#include "aclnn/limits.h"

#include <algorithm>
#include <utility>

namespace fake {

bool in_place(const Views& inputs, const Views& outputs) {
  return std::ranges::equal(inputs, outputs, {}, &View::data, &View::data);
}

bool same_shapes(std::initializer_list<Views> lists) {
  return std::ranges::all_of(lists, [&](const Views& list) {
    return list.empty() || std::ranges::equal(list, *lists.begin(), {}, &View::sizes, &View::sizes);
  });
}

bool none_empty(const Views& list) {
  return std::ranges::all_of(list, &View::count);
}

bool all_contiguous(const Views& list) {
  return std::ranges::all_of(list, &View::is_contiguous);
}

bool between(double value, double low, double high) {
  return value >= low && value <= high;
}

bool all_between(const Integers& values, i64 low, i64 high) {
  return std::ranges::all_of(values, [=](i64 value) { return value >= low && value <= high; });
}

bool has_axis(const View& view, i64 dim) {
  int rank = std::max(view.rank(), 1);
  return dim >= -rank && dim < rank;
}

bool has_axes(const View& view, const Integers& dims) {
  bool seen[8] = {};
  return std::ranges::all_of(dims, [&](i64 dim) {
    return has_axis(view, dim) && !std::exchange(seen[view.axis(dim)], true);
  });
}

i64 size_along(const View& view, i64 dim) {
  int axis = view.axis(dim);
  return view.rank() ? view.sizes[axis] : 1;
}

bool fits(i64 value, Type type) {
  if (is_float(type)) return type != kF16 || between(value, -65504, 65504);
  Integers values{value};
  round_to(type, values);
  return values[0] == value;
}

bool promotes_to(const View& a, const View& b, Types allowed, const View& out) {
  expect_castable(promote(a.type, b.type), out.type);
  return types(promote(a.type, b.type)) & allowed;
}

bool is_shaped(const View& view, const Shape& sizes) {
  return !view || view.sizes == sizes;
}

bool all_shaped(std::initializer_list<View> views, const Shape& sizes) {
  return std::ranges::all_of(views, [&](const View& view) { return is_shaped(view, sizes); });
}

bool has_outputs(const Integers& mask, const Views& outputs) {
  return std::ranges::equal(mask, outputs,
                            [](i64 wanted, const View& it) { return !wanted || it; });
}

bool is_fp32_and_half(Type a, Type b) {
  return types(a, b) == types(kF32, kF16) || types(a, b) == types(kF32, kBF16);
}

i64 count_matrices(const Views& list) {
  return list[0].rank() == 3 ? list[0].sizes[0] : list.size();
}

Integers spatial_sizes(const View& view) {
  return {view.sizes.at + std::min(view.rank(), 2), view.sizes.at + view.rank()};
}

Integers plane(const Integers& values) {
  return {values.end() - std::min<i64>(values.size(), 2), values.end()};
}

bool is_transposed(const View& view) {
  return view.rank() >= 2 && view.strides[-2] == 1 && view.strides[-1] == view.sizes[-2] &&
         view.sizes[-2] * view.sizes[-1] != 1;
}

bool is_math_type(i64 math, const View& input) {
  return between(math, 0, 3) && (math != 2 || input.type != kBF16);
}

Types number_type(const Views& list) {
  return types(list[0].type == kF16 ? kF16 : is_float(list[0].type) ? kF32 : kI32);
}

Types newer_number_type(const Views& list) {
  return is_950() && is_float(list[0].type) ? types(kF32) : number_type(list);
}

Types widest_type(const Views& list) {
  return types(is_float(list[0].type) ? kF64 : kI64);
}

}  // namespace fake
