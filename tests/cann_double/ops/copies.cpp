#include <cmath>

#include "aclnn/operator.h"

namespace fake {
namespace {

Kernel assign(View to, View from) {
  if (to.type != from.type) expect_types(kConvertible, {to, from});
  return [to, from = from.expand(to.sizes)] { copy(to, from); };
}

Kernel cast(View x, Type type, View out) {
  EXPECT(type == out.type, "the output is not of the type asked for");
  expect_shape(x.sizes, {out});
  return assign(out, x);
}

Kernel concatenate(std::vector<View> parts, i64 dim, View out) {
  // As in PyTorch, an empty vector joins anything.
  std::erase_if(parts, [](const View& part) { return part.sizes == Shape{0}; });
  EXPECT(out.rank(), "a tensor without dimensions cannot be joined");
  int axis = parts.empty() ? 0 : out.axis(dim);
  Shape shape = out.sizes;
  i64 total = 0;
  for (const View& part : parts) {
    total += shape[axis] = part.sizes[axis];
    expect_shape(shape, {part});
    if (part.type != out.type) expect_types(kUsual, {part, out});
    expect_castable(part.type, out.type);
  }
  shape[axis] = total;
  expect_shape(shape, {out});
  return [=] {
    i64 start = 0;
    for (const View& part : parts) {
      copy(out.narrow(axis, start, part.sizes[axis]), part);
      start += part.sizes[axis];
    }
  };
}

Kernel stack(std::vector<View> parts, i64 dim, View out) {
  for (View& part : parts) {
    EXPECT(part.rank() + 1 == out.rank(), "the output needs one dimension more than the inputs");
    part = part.with_axis(out.axis(dim));
  }
  return concatenate(parts, dim, out);
}

// Each part is padded with zeros to a multiple of `chunks` rows, and gives each chunk its share.
Kernel chunk_cat(std::vector<View> parts, i64 dim, i64 chunks, View out) {
  EXPECT(dim == 0 && chunks > 0, "only dimension 0 can be chunked, into at least one chunk");
  expect_types(parts[0].type == kF32 ? types(kF32) : kFloats, {out});
  auto share = [=](const View& part) {
    return (part.sizes[0] + chunks - 1) / chunks * part.sizes.part(1, part.rank()).count();
  };
  i64 width = 0;
  for (const View& part : parts) {
    EXPECT(part.rank(), "a tensor has no dimensions");
    expect_types(kFloats & types(parts[0].type), {part});
    width += share(part);
  }
  expect_shape({chunks, width}, {out});
  return [=] {
    i64 start = 0;
    for (const View& part : parts) {
      Reals values = read(part);
      values.resize(chunks * share(part));
      write(out.narrow(1, start, share(part)), values);
      start += share(part);
    }
  };
}

// Only in integers, where the length is beyond doubt.
Kernel count_in_reals(double start, double end, double step, View out) {
  EXPECT(step && (end - start) / step >= 0, "the step does not lead to the end");
  expect_shape({i64(std::ceil((end - start) / step))}, {out});
  return [=] {
    Reals values(out.count());
    for (i64 i = 0; i < out.count(); ++i) values[i] = start + i * step;
    write(out, values);
  };
}

Kernel count(View start, View end, View step, View out) {
  expect_types(kFloats | kIndices | types(kF64), {out});
  if (is_float(out.type)) return count_in_reals(start.number(), end.number(), step.number(), out);
  i64 first = read_integers(start)[0], stride = read_integers(step)[0];
  i64 span = read_integers(end)[0] - first;
  EXPECT(stride && (!span || (span > 0) == (stride > 0)), "the step does not lead to the end");
  expect_shape({span / stride + (span % stride != 0)}, {out});
  return [=] {
    Integers values(out.count());
    for (i64 i = 0; i < out.count(); ++i) values[i] = first + i * stride;
    write(out, values);
  };
}

}  // namespace

OPERATOR(Arange, (S start, S end, S step, Out out), count(start, end, step, out))
OPERATOR(InplaceCopy, (Out to, T from), assign(to, from))
OPERATOR(Cast, (T x, Type type, Out out), cast(x, type, out))
OPERATOR(InplaceFillScalar, (Out x, S value), assign(x, value))
OPERATOR(InplaceZero, (Out x),
         assign(x, {.type = View(x).type, .sizes = {}, .strides = {}, .is_scalar = true}))
OPERATOR(Cat, (List parts, i64 dim, Out out), concatenate(parts, dim, out))
OPERATOR(Stack, (List parts, i64 dim, Out out), stack(parts, dim, out))
OPERATOR(ChunkCat, (List parts, i64 dim, i64 chunks, Out out), chunk_cat(parts, dim, chunks, out))

}  // namespace fake
