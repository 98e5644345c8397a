// What the `limits` and `dtypes` of a row may use.
#pragma once

#include "aclnn/view.h"

namespace fake {

bool in_place(const Views& inputs, const Views& outputs);
// The lists that are not absent have one length, and their members the same shapes.
bool same_shapes(std::initializer_list<Views> lists);
bool none_empty(const Views& list);
bool all_contiguous(const Views& list);
bool between(double value, double low, double high);
bool all_between(const Integers& values, i64 low, i64 high);
bool has_axis(const View& view, i64 dim);
// They are axes of the view, and none comes twice.
bool has_axes(const View& view, const Integers& dims);
// 1 for a tensor without dimensions.
i64 size_along(const View& view, i64 dim);
bool fits(i64 value, Type type);
// The two promote to a type that is among these, and can be cast to the output's.
bool promotes_to(const View& a, const View& b, Types allowed, const View& out);
// It is absent, or has this shape.
bool is_shaped(const View& view, const Shape& sizes);
bool all_shaped(std::initializer_list<View> views, const Shape& sizes);
// There is a flag for each output, and those that are asked for are not absent.
bool has_outputs(const Integers& mask, const Views& outputs);
// One is fp32, and the other fp16 or bf16.
bool is_fp32_and_half(Type a, Type b);
// In a list of matrices, or of one stack of them.
i64 count_matrices(const Views& list);
// The sizes from the third on.
Integers spatial_sizes(const View& view);
// Of values for the spatial axes, those for height and width, or the one for length.
Integers plane(const Integers& values);
// The last two axes are stored the other way round, and are not both of size 1.
bool is_transposed(const View& view);
// Math type 2 computes in fp16, which bf16 may not ask for.
bool is_math_type(i64 math, const View& input);

// A kernel for lists holds its number in fp16 for fp16, fp32 for other floats, and else int32.
Types number_type(const Views& list);
// The same, except that a 950 has fp32 for fp16.
Types newer_number_type(const Views& list);
// fp64 for a list of floats, and else int64.
Types widest_type(const Views& list);

}  // namespace fake
