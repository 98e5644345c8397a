// Operators that take indices. Each works out row-major places in a tensor, then takes or puts.
#include <cstring>

#include "aclnn/operator.h"
#include "ops/indices.h"

namespace fake {
namespace {

i64 within(i64 index, i64 size) {
  REQUIRE(index >= 0 && index < size, kVectorCoreFault, "the index %ld is outside a size of %ld",
          index, size);
  return index;
}

void take(const View& x, const Integers& places, const View& out) {
  i64 item = size_of(x.type);
  std::string all(x.count() * item, 0), chosen(places.size() * item, 0);
  read_bytes(x, all.data());
  for (size_t i = 0; i < places.size(); ++i)
    memcpy(&chosen[i * item], &all[places[i] * item], item);
  write_bytes(out, chosen.data());
}

void put(const View& x, const Integers& places, const View& values, bool adds, const View& out) {
  auto run = [&](auto all, auto given) {
    for (size_t i = 0; i < places.size(); ++i)
      all[places[i]] = adds ? all[places[i]] + given[i] : given[i];
    write(out, all);
  };
  is_float(x.type) ? run(read(x), read(values)) : run(read_integers(x), read_integers(values));
}

// Each element of `index` stands for the one at its own coordinates, but for that along `axis`.
Integers places_along(const Shape& shape, int axis, const View& index) {
  Integers places = read_integers(index);
  for (size_t i = 0; i < places.size(); ++i) {
    i64 rest = i, stride = 1, place = 0;
    for (int d = shape.rank - 1; d >= 0; stride *= shape[d], rest /= index.sizes[d], --d)
      place += stride * (d == axis ? unchecked_index(places[i], shape[d]) : rest % index.sizes[d]);
    places[i] = place;
  }
  return places;
}

int expect_along(const View& x, i64 dim, const View& index) {
  expect_types(kUsual, {x});
  expect_types(kIndices, {index});
  EXPECT(x.rank() && index.rank() == x.rank(), "the index does not have the input's rank");
  for (int d = 0; d < x.rank(); ++d)
    EXPECT(d == x.axis(dim) || index.sizes[d] <= x.sizes[d], "the index is larger than the input");
  return x.axis(dim);
}

Kernel gather(View x, i64 dim, View index, View out) {
  int axis = expect_along(x, dim, index);
  expect_types(types(x.type), {out});
  expect_shape(index.sizes, {out});
  return [=] { take(x, places_along(x.sizes, axis, index), out); };
}

Kernel index_select(View x, i64 dim, View index, View out) {
  EXPECT(index.rank() <= 1, "the index is not a vector");
  Shape shape = x.sizes;
  shape[x.axis(dim)] = index.count();
  while (index.rank() < x.rank() - x.axis(dim)) index = index.with_axis(index.rank());
  return gather(x, dim, index.expand(shape), out);
}

Kernel scatter(View x, i64 dim, View index, View source, i64 reduce, View out) {
  EXPECT(reduce == 0 || reduce == 1, "reduction %ld is not supported", reduce);
  int axis = expect_along(x, dim, index);
  expect_types(types(x.type), {x, source, out});
  EXPECT(source.rank() == index.rank(), "the source does not have the index's rank");
  for (int d = 0; d < index.rank(); ++d) {
    EXPECT(index.sizes[d] <= source.sizes[d], "the index is larger than the source");
    source = source.narrow(d, 0, index.sizes[d]);
  }
  expect_shape(x.sizes, {out});
  return [=] { put(x, places_along(x.sizes, axis, index), source, reduce, out); };
}

// An index of the shape [0] stands for a whole dimension. Negative ones count from the end.
struct Lookup {
  Lookup(const View& x, std::vector<View> given) : source(x) {
    expect_types(kUsual, {x});
    EXPECT(std::ssize(given) <= x.rank(), "there are more indices than dimensions");
    for (int d = 0; d < x.rank(); ++d) {
      if (d >= std::ssize(given) || given[d].sizes == Shape{0}) {
        source = source.move_to_end(indices.size());
        continue;
      }
      expect_types(kIndices, {given[d]});
      // As in NumPy, indices that are apart put their dimensions first.
      leading = indices.empty() || d == leading + std::ssize(indices) ? d - indices.size() : 0;
      indices.push_back(given[d]);
      shared = broadcast(shared, given[d].sizes);
    }
    sizes = source.sizes;
    tail = sizes.part(indices.size(), x.rank());
  }

  Shape result() const { return tail.part(0, leading) + shared + tail.part(leading, tail.rank); }

  // A tensor of the result's shape, in the order of `places`.
  View reordered(View x) const {
    for (int d = 0; d < tail.rank; ++d) x = x.move_to_end(d < leading ? 0 : shared.rank);
    return x;
  }

  Integers places() const {
    Integers rows(shared.count()), all;
    for (size_t d = 0; d < indices.size(); ++d) {
      Integers values = read_integers(indices[d].expand(shared));
      for (size_t i = 0; i < rows.size(); ++i)
        rows[i] = rows[i] * sizes[d] + within(values[i] + (values[i] < 0) * sizes[d], sizes[d]);
    }
    for (i64 row : rows) {
      for (i64 i = 0, width = tail.count(); i < width; ++i) all.push_back(row * width + i);
    }
    return all;
  }

  View source;  // With the indexed dimensions first.
  int leading = 0;
  Shape sizes, shared, tail;
  std::vector<View> indices;
};

Kernel look_up(View x, std::vector<View> indices, View out) {
  if (!out.count()) return [] {};  // Here an index of the shape [0] may be meant as one.
  Lookup lookup(x, indices);
  expect_types(types(x.type), {out});
  expect_shape(lookup.result(), {out});
  EXPECT(out.is_contiguous(), "the output is not contiguous");
  return [=] { take(lookup.source, lookup.places(), lookup.reordered(out)); };
}

Kernel store(View x, std::vector<View> indices, View values, bool accumulate) {
  Lookup lookup(x, indices);
  expect_types(types(x.type), {values});
  values = lookup.reordered(values.expand(lookup.result()));
  return [=] { put(lookup.source, lookup.places(), values, accumulate, lookup.source); };
}

}  // namespace

OPERATOR(Gather, (T x, i64 dim, T index, Out out), gather(x, dim, index, out))
OPERATOR(IndexSelect, (T x, i64 dim, T index, Out out), index_select(x, dim, index, out))
OPERATOR(Scatter, (T x, i64 dim, T index, T source, i64 reduce, Out out),
         scatter(x, dim, index, source, reduce, out))
OPERATOR(ScatterAdd, (T x, i64 dim, T index, T source, Out out),
         scatter(x, dim, index, source, 1, out))
OPERATOR(Index, (T x, List indices, Out out), look_up(x, indices, out))
OPERATOR(IndexPutImpl, (Out x, List indices, T values, bool accumulate, bool /*unsafe*/),
         store(x, indices, values, accumulate))

}  // namespace fake
