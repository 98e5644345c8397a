#include "aclnn/row.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "aclnn/objects.h"

namespace fake {

void expect_dtype(const char* name, const View& view, Types allowed) {
  if (machine().is_first_generation) allowed &= ~types(kBF16);
  EXPECT(!view || allowed >> view.type & 1, "%s is not supported for %s", name_of(view.type), name);
}

void expect_dtype(const char* name, const Views& list, Types allowed) {
  for (const View& view : list) {
    expect_dtype(name, view, allowed);
    EXPECT(view.type == list[0].type, "%s mixes dtypes", name);
  }
}

Types dtype_of(const View& view) {
  return view ? types(view.type) : 0;
}

Types dtype_of(const Views& list) {
  return list.empty() ? 0 : dtype_of(list[0]);
}

void expect_image(const char* name, const View& view) {
  int rank = view.rank();
  Format wanted = rank == 3 ? kNCL : rank == 4 ? kNCHW : rank == 5 ? kNCDHW : kND;
  EXPECT(view.layout == wanted, "%s has the format %s and not %s", name, name_of(view.layout),
         name_of(wanted));
}

void expect_length(const char* name, const Views& list, size_t longest) {
  EXPECT(list.size() <= longest, "%s has %zu members, and may have %zu", name, list.size(),
         longest);
}

std::string text_argument(const char* text, bool is_optional) {
  REQUIRE(text || is_optional, kNullArgument, "a string is null");
  return text ? text : "";
}

View rounded(const View& scalar, Types type) {
  View result = scalar;
  result.type = Type(std::countr_zero(type));
  if (!scalar || !is_float(result.type)) return scalar;
  double value = scalar.number();
  store(result.type, result.scalar, 1, 1, &value);
  return result;
}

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

Argument::Argument(const View& view) : views{view} {}
Argument::Argument(const Views& list) : views(list) {}
Argument::Argument(const Integers& integers) : integers(integers) {}
Argument::Argument(const std::string& text) : text(text) {}
Argument::Argument(i64 integer) : integer(integer) {}
Argument::Argument(double real) : real(real) {}

Kernel by_meaning(const char* name, std::initializer_list<Argument> arguments) {
  return [name, arguments = Arguments(arguments)] {
    // Loaded this late so that a program which needs no meaning does without torch.
    static void* const library = dlopen(CANN_DOUBLE_MEANINGS, RTLD_NOW);
    void* meaning = library ? dlsym(library, format("meaning_of_%s", name).c_str()) : nullptr;
    REQUIRE(meaning, kUnsupported, "%s could not be loaded", CANN_DOUBLE_MEANINGS);
    reinterpret_cast<void (*)(const Arguments&)>(meaning)(arguments);
  };
}

void report_sizes(const View& output, const Shape& sizes) {
  std::lock_guard lock(big_lock());
  auto tensor = std::dynamic_pointer_cast<Tensor>(lookup(output.descriptor));
  EXPECT(tensor, "an output's descriptor was destroyed before it got its sizes");
  tensor->view.sizes = tensor->view.strides = sizes;
  for (int i = 0; i < sizes.rank; ++i)
    tensor->view.strides[i] = sizes.part(i + 1, sizes.rank).count();
}

}  // namespace fake
