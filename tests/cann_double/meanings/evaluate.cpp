#include "meanings/evaluate.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/record_function.h>

namespace fake::meanings {
namespace {

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <class Number>
Tensor from_values(std::vector<Number> values, const Shape& sizes) {
  Tensor result =
      at::empty({sizes.at, size_t(sizes.rank)}, c10::CppTypeToScalarType<Number>::value);
  std::copy(values.begin(), values.end(), result.data_ptr<Number>());
  return result;
}

template <class Number>
std::vector<Number> values_of(const Tensor& tensor) {
  Tensor dense = tensor.to(c10::CppTypeToScalarType<Number>::value).contiguous();
  return {dense.data_ptr<Number>(), dense.data_ptr<Number>() + dense.numel()};
}

Shape sizes_of(const Tensor& tensor) {
  Shape sizes;
  for (i64 size : tensor.sizes()) sizes.push(size);
  return sizes;
}

void write_tensor(const View& to, const Tensor& values) {
  if (to.type == kC64) {
    Tensor parts = at::view_as_real(values.to(at::kComplexDouble));
    return write(to.as_real(), values_of<double>(parts));
  }
  values.is_floating_point() || is_float(to.type) ? write(to, values_of<double>(values))
                                                  : write(to, values_of<i64>(values));
}

void deliver(const Output& output, View to, const Tensor& result) {
  if (!to || !result.defined()) return;
  Shape sizes = sizes_of(result);
  if (output.is_resized) {
    EXPECT(to.is_contiguous() && to.count() >= sizes.count(), "%s has no room for %s", output.name,
           text_of(sizes).c_str());
    report_sizes(to, sizes);
    to.sizes = {sizes.count()};
    to.strides = {1};
  } else {
    EXPECT(to.sizes == sizes, "%s has the shape %s and not %s", output.name,
           text_of(to.sizes).c_str(), text_of(sizes).c_str());
  }
  write_tensor(to, result);
}

void deliver_all(std::initializer_list<Output> outputs, const Results& results) {
  EXPECT(results.outputs.size() == outputs.size(), "the meaning gives %zu results for %zu outputs",
         results.outputs.size(), outputs.size());
  const Output* output = outputs.begin();
  for (const Tensors& tensors : results.outputs) {
    EXPECT(tensors.empty() || tensors.size() == output->views.size(), "%s needs %zu members",
           output->name, tensors.size());
    for (size_t i = 0; i < tensors.size(); ++i) deliver(*output, output->views[i], tensors[i]);
    ++output;
  }
}

}  // namespace

Tensor tensor_of(const View& view) {
  if (!view) return {};
  if (view.type == kC64) return at::view_as_complex(tensor_of(view.as_real()));
  if (is_float(view.type)) return from_values(read(view), view.sizes);
  Tensor integers = from_values(read_integers(view), view.sizes);
  return view.type == kBool ? integers.to(at::kBool) : integers;
}

Tensor tensor_of(const Scalar& number) {
  return at::scalar_tensor(number, number.type());
}

Tensors tensors_of(const Views& list) {
  Tensors tensors;
  for (const View& view : list) tensors.push_back(tensor_of(view));
  return tensors;
}

Scalar scalar_of(const View& view) {
  return tensor_of(view).item();
}

std::vector<Scalar> scalars_of(const Views& list) {
  std::vector<Scalar> scalars;
  for (const View& view : list) scalars.push_back(scalar_of(view));
  return scalars;
}

Tensor round_as(Type type, const Tensor& values) {
  auto convert = [&](auto all) {
    round_to(type, all);
    return from_values(std::move(all), sizes_of(values));
  };
  return is_float(type) ? convert(values_of<double>(values)) : convert(values_of<i64>(values));
}

Tensor for_cube(const Tensor& values, Type type, int math) {
  Reals all = values_of<double>(values);
  round_for_cube(type, math, all);
  return from_values(std::move(all), sizes_of(values));
}

Tensor within(const Tensor& indices, i64 size) {
  for (i64 index : values_of<i64>(indices)) {
    REQUIRE(index >= 0 && index < size, kVectorCoreFault, "the index %ld is not below %ld", index,
            size);
  }
  return indices;
}

Results::Results(std::initializer_list<Results> several) {
  for (const Results& each : several)
    outputs.insert(outputs.end(), each.outputs.begin(), each.outputs.end());
}

void evaluate(std::initializer_list<Output> outputs, Borrowed<Results> meaning) {
  // The process's autograd, profiler and user must not take this for work of theirs.
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  at::DisableRecordFunctionGuard unrecorded;
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard unwarned(&silence);
  try {
    deliver_all(outputs, meaning());
  } catch (const c10::Error& error) {
    refuse(kVectorCoreFault, "%s", error.what_without_backtrace());
  } catch (const std::exception& error) {
    refuse(kVectorCoreFault, "%s", error.what());
  }
}

}  // namespace fake::meanings
