#include "aclnn/row.h"

#include <dlfcn.h>

#include <bit>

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
  if (!scalar) return scalar;
  View result = scalar;
  result.type = Type(std::countr_zero(type));
  is_float(scalar.type) ? store(result.type, result.scalar, 1, 1, read(scalar).data())
                        : store(result.type, result.scalar, 1, 1, read_integers(scalar).data());
  return result;
}

Views rounded(Views scalars, Types type) {
  for (View& scalar : scalars) scalar = rounded(scalar, type);
  return scalars;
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
