// Operators on images: convolutions of one to three dimensions, pooling, resizing and padding.
#include <ATen/ops/max_pool2d_with_indices_backward_meta_dispatch.h>
#include <ATen/ops/max_pool2d_with_indices_meta_dispatch.h>
#include <ATen/ops/upsample_bilinear2d_backward_meta_dispatch.h>

#include <cfloat>

#include "ops/cann/assertions.h"
#include "ops/cann/kernels/rows.h"

namespace npu::ops::aclnn {
namespace {

struct ConvolutionCall {
  explicit ConvolutionCall(const Call& call)
      : input(call.tensor("input")),
        weight(call.tensor("weight")),
        groups(call.integer("groups")),
        is_transposed(call.flag("transposed")) {
    const auto for_each_side = [&](const char* name) {
      const at::DimVector given = call[name].toDimVector();
      return given.size() == 1 ? at::DimVector(sides(), given.front()) : given;
    };
    stride = for_each_side("stride");
    padding = for_each_side("padding");
    dilation = for_each_side("dilation");
    output_padding = is_transposed ? for_each_side("output_padding") : at::DimVector(sides(), 0);
  }

  size_t sides() const { return std::max<int64_t>(weight.dim() - 2, 0); }
  int64_t channels_out() const { return is_transposed ? weight.size(1) * groups : weight.size(0); }

  at::DimVector output_sizes() const {
    at::DimVector sizes{input.size(0), channels_out()};
    for (size_t i = 0; i < sides(); ++i) {
      const int64_t size = input.size(i + 2), reach = dilation[i] * (weight.size(i + 2) - 1) + 1;
      const int64_t room = size + 2 * padding[i] - reach;
      sizes.push_back(is_transposed
                          ? (size - 1) * stride[i] - 2 * padding[i] + reach + output_padding[i]
                      : room < 0 ? 0
                                 : room / stride[i] + 1);
    }
    return sizes;
  }

  // Within what PyTorch allows, and the vendor's limits.
  bool is_valid() const {
    const auto within = [&](Ints values, int64_t least, int64_t most) {
      return values.size() == sides() && std::ranges::all_of(values, [&](int64_t each) {
               return each >= least && each <= most;
             });
    };
    if (sides() < 1 || sides() > 3 || input.dim() != weight.dim() || weight.numel() == 0 ||
        groups < 1 || groups > 65535 || weight.size(0) % groups != 0 ||
        input.size(1) != (is_transposed ? weight.size(0) : weight.size(1) * groups) ||
        !within(input.sizes().slice(2), 1, 1'000'000) || !within(weight.sizes().slice(2), 1, 255) ||
        !within(stride, 1, 63) || !within(padding, 0, 255) || !within(dilation, 1, 255) ||
        !within(output_padding, 0, 255)) {
      return false;
    }
    return std::ranges::equal(output_padding, stride, std::less()) &&
           within(Ints(output_sizes()).slice(2), 1, INT32_MAX);
  }

  const Tensor input, weight;
  const int64_t groups;
  const bool is_transposed;
  at::DimVector stride, padding, dilation, output_padding;
};

struct PoolingWindow {
  explicit PoolingWindow(const Call& call)
      : size(call["kernel_size"].toDimVector()),
        stride(call["stride"].toDimVector()),
        padding(call["padding"].toDimVector()),
        dilation(call["dilation"].toDimVector()),
        rounds_up(call.flag("ceil_mode")) {}

  const at::DimVector size, stride, padding, dilation;
  const bool rounds_up;
};

}  // namespace

bool can_convolve(const Call& call) {
  const ConvolutionCall c(call);
  const Tensor bias = call.tensor("bias"), grad = call.tensor("grad_output");
  return has_one_dtype(call) && c.is_valid() &&
         (!bias.defined() || bias.sizes() == Ints(c.channels_out())) &&
         (!grad.defined() || grad.sizes() == c.output_sizes());
}

Results convolution(const Call& call) {
  const ConvolutionCall c(call);
  const Tensor out = fresh(c.input, c.output_sizes());
  Convolution(c.input, c.weight, call.tensor("bias"), c.stride, c.padding, c.dilation,
              c.is_transposed, c.output_padding, c.groups, out, convolution_math(c.input));
  return {out};
}

Results convolution_backward(const Call& call) {
  const ConvolutionCall c(call);
  const auto wanted = wanted_gradients(call);
  const Tensor dinput = fresh(c.input), dweight = fresh(c.weight);
  const Tensor dbias = fresh(c.weight, {c.channels_out()});
  if (c.input.numel() == 0) {
    dweight.zero_(), dbias.zero_();
  } else {
    ConvolutionBackward(call.tensor("grad_output"), c.input, c.weight, dbias.sizes(), c.stride,
                        c.padding, c.dilation, c.is_transposed, c.output_padding,
                        static_cast<int32_t>(c.groups), wanted, convolution_math(c.input), dinput,
                        dweight, dbias);
  }
  return {wanted[0] ? dinput : Tensor(), wanted[1] ? dweight : Tensor(),
          wanted[2] ? dbias : Tensor()};
}

bool is_undilated(const Call& call) {
  return std::ranges::all_of(call["dilation"].toDimVector(),
                             [](int64_t each) { return each == 1; });
}

Results max_pool(const Call& call) {
  const Tensor self = call.self();
  const PoolingWindow w(call);
  const Tensor meta = std::get<0>(at::meta::max_pool2d_with_indices(
      self, w.size, w.stride, w.padding, w.dilation, w.rounds_up));
  const Tensor out = fresh(self, meta.sizes()), indices = fresh(self, meta.sizes(), at::kInt);
  if (out.numel() == 0) return {out, indices.to(at::kLong)};
  // The vendor's kernel takes neither NaN nor -inf, so it only finds where the largest is.
  const Tensor ordered = self.to(at::kFloat).nan_to_num(INFINITY, FLT_MAX, -FLT_MAX);
  MaxPool2dWithIndices(ordered, both(w.size), both(w.stride, w.size), both(w.padding), {1, 1},
                       w.rounds_up, fresh(ordered, meta.sizes()), indices);
  const Tensor places = indices.to(at::kLong);
  Gather(self.flatten(-2), self.dim() - 2, places.flatten(-2), out.flatten(-2));
  return {out, remember_values(places, {0, self.size(-2) * self.size(-1) - 1})};
}

Results max_pool_backward(const Call& call) {
  const Tensor grad = call.tensor("grad_output"), self = call.self();
  const Tensor indices = call.tensor("indices");
  const PoolingWindow w(call);
  at::meta::max_pool2d_with_indices_backward(grad, self, w.size, w.stride, w.padding, w.dilation,
                                             w.rounds_up, indices);
  const Tensor out = fresh(self, self.sizes(), at::kFloat);
  MaxPool2dWithIndicesBackward(
      grad.to(at::kFloat), self.to(at::kFloat),
      checked_indices(call, indices, 0, self.size(-2) * self.size(-1)).to(at::kInt), both(w.size),
      both(w.stride, w.size), both(w.padding), {1, 1}, w.rounds_up, out);
  return {out.to(self.dtype())};
}

// Before the 950, the vendor's kernel has no bf16.
Results bilinear_backward(const Call& call) {
  const Tensor given = call.tensor("grad_output");
  const Tensor grad = given.scalar_type() == at::kBFloat16 ? given.to(at::kFloat) : given;
  const at::DimVector output_size = call["output_size"].toDimVector();
  const at::DimVector input_size = call["input_size"].toDimVector();
  const bool aligns = call.flag("align_corners");
  const auto scale = [&](const char* name) { return call[name].toOptional<double>().value_or(0); };
  const Tensor out = fresh(
      grad, at::meta::upsample_bilinear2d_backward(grad, output_size, input_size, aligns).sizes());
  UpsampleBilinear2dBackward(grad, output_size, input_size, aligns, scale("scales_h"),
                             scale("scales_w"), out);
  return {out.to(given.dtype())};
}

bool can_reflect(const Call& call) {
  const Tensor self = call.self();
  const at::DimVector padding = call["padding"].toDimVector();
  if ((self.dim() != 3 && self.dim() != 4) || padding.size() != 4) return false;
  const auto fits = [&](int side, int dim) {
    return padding[side] >= 0 && padding[side] < self.size(dim);
  };
  return fits(0, -1) && fits(1, -1) && fits(2, -2) && fits(3, -2);
}

}  // namespace npu::ops::aclnn
