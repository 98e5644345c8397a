// RMS norm, SwiGLU and rotary embedding. A call that these decline, be it unusual or wrong, goes to
// the operator's definition in torch_npu/ops.
#include <ATen/ExpandUtils.h>

#include "ops/cann/kernels/kernels.h"

namespace npu::ops::aclnn {
namespace {

bool has_floats(const Call& call) {
  return has_data(call) && call.all_inputs([](const Tensor& each) {
    return has(kFloats, each.scalar_type()) && !each.is_cpu();
  });
}

// The vendor wants one dtype, and fp32 holds the other two.
Dtype shared_type(std::initializer_list<Tensor> tensors) {
  const Dtype first = tensors.begin()->scalar_type();
  const auto differs = [&](In each) { return each.defined() && each.scalar_type() != first; };
  return std::ranges::any_of(tensors, differs) ? at::kFloat : first;
}

Results normalise(const Tensor& x, const Call& call) {
  const Tensor gamma = call.tensor("gamma");
  const Dtype type = shared_type({x, gamma});
  const Tensor out = fresh(x, x.sizes(), type),
               rstd = fresh(x, statistics_sizes(x, gamma.dim()), at::kFloat);
  RmsNorm(x.to(type), gamma.to(type), call.real("epsilon"), out, rstd);
  return {out.to(x.scalar_type()), rstd};
}

// Of the shapes that the vendor documents, only one serves both modes and has no limits that depend
// on the chip: (batch, position, head, feature), with angles by position and feature alone.
struct Rotation {
  static constexpr int64_t kWidthLimit = 896, kRepeatLimit = 1000;

  Rotation(const Call& call, const Tensor& x, Dtype type) : type(type) {
    const Tensor r1 = call.tensor("r1"), r2 = call.tensor("r2");
    const int64_t rank = x.dim() - 1, width = x.size(-1);
    const at::DimVector ones(x.dim(), 1);
    angle_sizes = at::infer_size_dimvector(at::infer_size_dimvector(r1.sizes(), r2.sizes()), ones);
    int64_t begin = 0, end = rank, batch = 1, heads = 1;
    const auto is_shared = [&](int64_t dim) {
      return begin < end && angle_sizes[dim] == 1 && batch * heads * x.size(dim) < kRepeatLimit;
    };
    while (end > 0 && is_shared(end - 1)) heads *= x.size(--end);
    while (is_shared(begin)) batch *= x.size(begin++);
    std::copy(x.sizes().begin() + begin, x.sizes().begin() + end, angle_sizes.begin() + begin);
    angle_sizes.back() = width;
    sizes = {batch, -1, heads, width};
    cos = r1.to(type).expand(angle_sizes).reshape({1, -1, 1, width});
    sin = r2.to(type).expand(angle_sizes).reshape({1, -1, 1, width});
    mode = call["rotary_mode"].toStringRef() == "interleave";
  }

  Tensor arranged(const Tensor& x) const { return x.defined() ? x.to(type).reshape(sizes) : x; }
  Tensor gradient_of(const Tensor& angles, const Tensor& found) const {
    return at::sum_to(found.view(angle_sizes), angles.sizes()).to(angles.scalar_type());
  }

  const Dtype type;
  at::DimVector sizes;
  at::DimVector angle_sizes;  // Before they are merged into positions.
  Tensor cos, sin;
  int64_t mode;
};

}  // namespace

bool can_rms_norm(const Call& call) {
  const Tensor x = call.tensor(call["x1"].isNone() ? "self" : "x1"), gamma = call.tensor("gamma");
  const Tensor x2 = call.tensor("x2"), dy = call.tensor("dy"), rstd = call.tensor("rstd");
  return has_floats(call) && gamma.dim() > 0 && gamma.dim() <= x.dim() &&
         x.sizes().slice(x.dim() - gamma.dim()) == gamma.sizes() &&
         (!x2.defined() || (x2.sizes() == x.sizes() && x2.dtype() == x.dtype())) &&
         (!dy.defined() ||
          (dy.sizes() == x.sizes() && rstd.sizes() == statistics_sizes(x, gamma.dim())));
}

Results rms_norm(const Call& call) {
  return normalise(call.self(), call);
}

Results add_rms_norm(const Call& call) {
  const Tensor x1 = call.tensor("x1"), x2 = call.tensor("x2"), gamma = call.tensor("gamma");
  if (has_one_dtype(call) && AddRmsNorm.exists()) {
    const Tensor out = fresh(x1), x = fresh(x1);
    const Tensor rstd = fresh(x1, statistics_sizes(x1, gamma.dim()), at::kFloat);
    AddRmsNorm(x1, x2, gamma, call.real("epsilon"), out, rstd, x);
    return {out, rstd, x};
  }
  const Tensor x = (x1 + x2).contiguous();
  Results results = normalise(x, call);
  results.emplace_back(x);
  return results;
}

Results rms_norm_backward(const Call& call) {
  const Tensor dy = call.tensor("dy"), x = call.self(), gamma = call.tensor("gamma");
  const Dtype type = shared_type({dy, x, gamma});
  const Tensor dx = fresh(x, x.sizes(), type), dgamma = fresh(x, gamma.sizes(), at::kFloat);
  const auto rows = [&](In each) { return each.to(type).reshape({-1, gamma.numel()}); };
  RmsNormGrad(rows(dy), rows(x), call.tensor("rstd").to(at::kFloat).reshape({-1, 1}),
              gamma.to(type).reshape(-1), rows(dx), dgamma.view(-1));
  return {dx.to(x.scalar_type()), dgamma.to(gamma.scalar_type())};
}

bool can_swiglu(const Call& call) {
  const Tensor x = call.self(), grad = call.tensor("grad_output");
  const int64_t dim = call.integer("dim");
  if (!has_data_of_one_dtype(call) || dim < -x.dim() || dim >= x.dim()) return false;
  at::DimVector halved(x.sizes());
  halved[at::maybe_wrap_dim(dim, x.dim())] /= 2;
  return x.size(dim) % 2 == 0 && (!grad.defined() || grad.sizes() == halved);
}

Results swiglu(const Call& call) {
  const Tensor x = call.self().contiguous();
  const int64_t dim = at::maybe_wrap_dim(call.integer("dim"), x.dim());
  const Tensor out = fresh(x.narrow(dim, 0, x.size(dim) / 2));
  SwiGlu(x, dim, out);
  return {out};
}

Results swiglu_backward(const Call& call) {
  const Tensor x = call.self().contiguous(), out = fresh(x);
  SwiGluGrad(call.tensor("grad_output").contiguous(), x,
             at::maybe_wrap_dim(call.integer("dim"), x.dim()), out);
  return {out};
}

bool can_rotate(const Call& call) {
  const Tensor x = call.self(), grad = call.tensor("grad");
  const std::string& mode = call["rotary_mode"].toStringRef();
  return has_floats(call) && !call.tensor("rotate").defined() &&
         (mode == "half" || mode == "interleave") && (x.dim() == 3 || x.dim() == 4) &&
         x.size(-1) % 2 == 0 && x.size(-1) < Rotation::kWidthLimit &&
         (!grad.defined() || grad.sizes() == x.sizes()) &&
         call.all_inputs([&](In each) { return at::is_expandable_to(each.sizes(), x.sizes()); });
}

Results rotary(const Call& call) {
  const Tensor x = call.self();
  const Rotation r(call, x, shared_type({x, call.tensor("r1"), call.tensor("r2")}));
  const Tensor out = fresh(x, x.sizes(), r.type);
  RotaryPositionEmbedding(r.arranged(x), r.cos, r.sin, r.mode, r.arranged(out));
  return {out.to(x.scalar_type())};
}

// The form that gives the input's gradient alone has the incoming gradient as `self`.
Results rotary_backward(const Call& call) {
  const bool has_input = !call["grad"].isNone();
  const Tensor grad = call.first(), x = has_input ? call.self() : Tensor();
  const Tensor r1 = call.tensor("r1"), r2 = call.tensor("r2");
  const Rotation r(call, grad, shared_type({grad, x, r1, r2}));
  const Tensor dx = fresh(grad, grad.sizes(), r.type), dcos = fresh(r.cos), dsin = fresh(r.sin);
  RotaryPositionEmbeddingGrad(r.arranged(grad), r.cos, r.sin, r.arranged(x), r.mode, r.arranged(dx),
                              dcos, dsin);
  if (!has_input) return {dx.to(grad.scalar_type())};
  return {dx.to(grad.scalar_type()), r.gradient_of(r1, dcos), r.gradient_of(r2, dsin)};
}

}  // namespace npu::ops::aclnn
