// What the code that is generated from a row of the table calls.
#pragma once

#include <string>

#include "aclnn/limits.h"
#include "aclnn/operator.h"

namespace fake {

// Each passes over what is absent. The members of a list must all have the type of the first.
void expect_dtype(const char* name, const View& view, Types allowed);
void expect_dtype(const char* name, const Views& list, Types allowed);
Types dtype_of(const View& view);
Types dtype_of(const Views& list);
// NCL, NCHW or NCDHW for 3, 4 or 5 dimensions.
void expect_image(const char* name, const View& view);
void expect_length(const char* name, const Views& list, size_t longest);
std::string text_argument(const char* text, bool is_optional);
// A scalar as it is after a conversion to the lowest-numbered of these types.
View rounded(const View& scalar, Types type);
Views rounded(Views scalars, Types type);

struct Argument {
  Argument(const View& view);
  Argument(const Views& list);
  Argument(const Integers& integers);
  Argument(const std::string& text);
  Argument(i64 integer);
  Argument(double real);

  Views views;  // One for a tensor or a scalar, even if it is absent.
  Integers integers;
  std::string text;
  i64 integer = 0;
  double real = 0;
};
using Arguments = std::vector<Argument>;

// The kernel that evaluates the meaning of the row with this name.
Kernel by_meaning(const char* name, std::initializer_list<Argument> arguments);
// From a kernel: gives an output's descriptor the sizes that the data led to.
void report_sizes(const View& output, const Shape& sizes);

}  // namespace fake
