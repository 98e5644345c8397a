// Takes the arguments of a row to ATen, and what its meaning gives back to the outputs.
#pragma once

#include <ATen/Functions.h>
#include <ATen/TensorOperators.h>

#include <tuple>
#include <vector>

#include "aclnn/row.h"

// Apart from `fake`, which has a Tensor and a Scalar of its own.
namespace fake::meanings {

using at::Scalar;
using at::Tensor;
using Tensors = std::vector<Tensor>;

// Copies in double, int64, bool or complex128. What is absent gives an undefined tensor.
Tensor tensor_of(const View& view);
Tensor tensor_of(const Scalar& number);
Tensors tensors_of(const Views& list);
Scalar scalar_of(const View& view);
std::vector<Scalar> scalars_of(const Views& list);
// The values that a tensor of this type would hold.
Tensor round_as(Type type, const Tensor& values);
// As a matrix product with this math type sees a tensor of this type.
Tensor for_cube(const Tensor& values, Type type, int math);
// Gives them back, or fails the task unless each is in [0, size).
Tensor within(const Tensor& indices, i64 size);

// For each output in order, its tensor or its list. An undefined tensor or an empty list leaves
// the output unwritten.
struct Results {
  Results(const Tensor& one) : outputs{{one}} {}
  Results(const Tensors& one) : outputs{one} {}
  Results(std::initializer_list<Results> several);
  template <class... Each>
  Results(const std::tuple<Each...>& several)
      : Results(
            std::apply([](const Each&... each) { return Results{Results(each)...}; }, several)) {}

  std::vector<Tensors> outputs;
};
inline const Tensor unwritten;

struct Output {
  const char* name;
  const Views& views;
  bool is_resized;  // It is filled from the front, and its descriptor gets the real sizes.
};
// What ATen rejects, such as an index out of range, fails the task.
void evaluate(std::initializer_list<Output> outputs, Borrowed<Results> meaning);

}  // namespace fake::meanings
