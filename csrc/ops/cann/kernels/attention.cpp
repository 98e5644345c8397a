// npu_fusion_attention and scaled_dot_product_attention on the vendor's kernels.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_fused_attention_overrideable.h>
#include <ATen/ops/_scaled_dot_product_fused_attention_overrideable_backward.h>
#include <ATen/ops/atleast_1d.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>
#include <cfloat>

#include "core/graph/capture.h"
#include "core/runtime/errors.h"
#include "ops/cann/kernels/causal_mask.h"
#include "ops/cann/kernels/flash.h"
#include "ops/cann/kernels/kernels.h"
#include "ops/cann/overrides.h"

namespace npu::ops::aclnn {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Flash fused_call(const Call& call) {
  Flash flash(call.tensor("query"), call.tensor("key"), call.tensor("value"),
              call["layout"].toStringRef(), call.integer("head_dim"));
  flash.by_token = call.flag("by_token");
  flash.scale = call.real("scale");
  flash.mask = call.tensor("mask");
  if (flash.mask.defined()) {
    flash.sparse_mode = call.integer("sparse_mode");
    flash.before = call.integer("before");
    flash.after = call.integer("after");
    // The vendor knows by itself where a causal mask hides a whole row.
    flash.has_blind_rows =
        flash.sparse_mode != Flash::kCausal && flash.sparse_mode != Flash::kCausalFromEnd;
  }
  if (!call["ends"].isNone()) {
    const std::vector<int64_t> ends = call["ends"].toIntVector();
    flash.query_ends.assign(ends.begin(), ends.begin() + ends.size() / 2);
    flash.key_ends.assign(ends.begin() + ends.size() / 2, ends.end());
  }
  return flash;
}

// With what needs the device, and so has no place in a condition.
Flash prepared(const Call& call) {
  Flash flash = fused_call(call);
  if (!Flash::is_installed(flash.is_packed(), flash.by_token)) {
    throw ops_error(Code::kNotFound, "The installed CANN lacks the kernels for attention.");
  }
  if (flash.sparse_mode >= Flash::kCausal) {
    if (flash.mask.numel() > 0) check_causal_mask(flash.mask);
    flash.mask = causal_mask(flash.query.device().index());
  }
  if (const Tensor seeds = call.tensor("seeds"); seeds.defined()) {
    flash.keep = call.real("keep_prob");
    flash.dropout.seed = seeds[0][0].item<int64_t>();
  }
  return flash;
}

// scaled_dot_product_attention's tensors are (batch, head, position, feature), but are mostly
// stored by position, and then the vendor can read them as they lie.
class Sdpa {
 public:
  // Without the mask, unless it is causal.
  Sdpa(In query, In key, In value, std::optional<double> scale, double dropout, bool is_causal)
      : by_position_(query.stride(1) < query.stride(2)),
        flash(turned(query), turned(key), turned(value), by_position_ ? "BSND" : "BNSD",
              query.size(-1)) {
    flash.scale = scale.value_or(1 / std::sqrt(flash.head_size));
    flash.keep = 1 - dropout;
    if (is_causal) {
      flash.mask = causal_mask(flash.query.device().index());
      flash.sparse_mode = Flash::kCausal;
      flash.after = 0;
    }
  }
  explicit Sdpa(const Call& call)
      : Sdpa(call.tensor("query"), call.tensor("key"), call.tensor("value"),
             call["scale"].toOptional<double>(), call.real("dropout_p"), call.flag("is_causal")) {}

  // The vendor's kernel gives zeros for a query that sees nothing.
  void hide(const Tensor& hidden) {
    if (!hidden.defined()) return;
    flash.mask = for_all_scores(hidden);
    flash.has_blind_rows = true;
  }

  // Such a query is shown everything, and gets zeros afterwards. That keeps its statistics finite.
  void show_only_with_statistics(const Tensor& seen) {
    if (!seen.defined()) return;
    blind_ = at::atleast_1d(seen).any(-1, /*keepdim=*/true).logical_not_();
    flash.mask = for_all_scores((seen | blind_).logical_not_());
  }

  void draw_dropout() {
    if (flash.keep == 1) return;
    const DeviceIndex device = flash.query.device().index();
    if (const auto capture = current_capture(device)) {
      capture->refuse("Dropout in the vendor's attention",
                      "Its seed passes through the host, so every replay would use one mask.");
    }
    flash.dropout = draw_position(std::nullopt, device);
  }

  // To the vendor's layout, and back.
  Tensor turned(In tensor) const { return by_position_ ? tensor.transpose(1, 2) : tensor; }
  Tensor without_blind_rows(In tensor) const {
    return blind_.defined() ? at::where(blind_, 0, tensor) : tensor;
  }

 private:
  Tensor for_all_scores(Tensor mask) const {
    while (mask.dim() < 4) mask = mask.unsqueeze(0);
    const auto [batch, heads, queries, keys] = flash.scores_sizes();
    return mask.expand({-1, -1, queries, keys});
  }

  const bool by_position_;
  Tensor blind_;

 public:
  Flash flash;
};

Tensor on_host(uint64_t value) {
  return at::scalar_tensor(static_cast<int64_t>(value), at::kLong);
}

Tensor logsumexp_of(In max, In sum) {
  return sum.select(-1, 0).log().add_(max.select(-1, 0));
}

// Keeps the vendor's own statistics and mask for backward. ATen's operator would have them
// converted in both directions.
struct FlashAttention : torch::autograd::Function<FlashAttention> {
  static Tensor forward(AutogradContext* context, In query, In key, In value, const Call* call) {
    const Tensor seen = call->tensor("attn_mask");
    const Tensor hidden = seen.defined() ? without_repeats(seen).logical_not() : Tensor();
    Sdpa sdpa(*call);
    sdpa.hide(hidden);
    sdpa.draw_dropout();
    const auto [turned_out, max, sum] = sdpa.flash.forward();
    // As no view, so that it may be changed in place.
    const Tensor out = sdpa.turned(turned_out).variable_data();
    context->save_for_backward({query, key, value, out, max, sum, hidden});
    context->saved_data = {{"scale", sdpa.flash.scale},
                           {"dropout", call->real("dropout_p")},
                           {"is_causal", call->flag("is_causal")},
                           {"seed", static_cast<int64_t>(sdpa.flash.dropout.seed)},
                           {"offset", static_cast<int64_t>(sdpa.flash.dropout.offset)}};
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    In grad = grads[0], query = saved[0], key = saved[1], value = saved[2], out = saved[3];
    In max = saved[4], sum = saved[5], hidden = saved[6];
    auto& options = context->saved_data;
    const double scale = options["scale"].toDouble(), dropout = options["dropout"].toDouble();
    const bool is_causal = options["is_causal"].toBool();
    const RandomPosition position{static_cast<uint64_t>(options["seed"].toInt()),
                                  static_cast<uint64_t>(options["offset"].toInt())};
    if (c10::GradMode::is_enabled() || !is_unobserved(grad)) {
      // ATen's operator knows about transforms, and that it has no derivative.
      Tensor logsumexp = logsumexp_of(max, sum);
      if (hidden.defined()) logsumexp.masked_fill_(at::atleast_1d(hidden).all(-1), FLT_MAX);
      const auto found = at::_scaled_dot_product_fused_attention_overrideable_backward(
          grad, query, key, value, hidden.defined() ? hidden.logical_not() : Tensor(),
          {true, true, true, false}, out, logsumexp, Tensor(), Tensor(), query.size(2), key.size(2),
          dropout, is_causal, on_host(position.seed), on_host(position.offset), scale);
      return {std::get<0>(found), std::get<1>(found), std::get<2>(found), Tensor()};
    }
    variable_list found;
    with_torch_errors([&] {
      Sdpa sdpa(query, key, value, scale, dropout, is_causal);
      sdpa.hide(hidden);
      sdpa.flash.dropout = position;
      for (In each : sdpa.flash.backward(sdpa.turned(grad), sdpa.turned(out), max, sum)) {
        found.push_back(sdpa.turned(each));
      }
    });
    found.emplace_back();
    return found;
  }
};

bool fits_flash(const Call& call, const Tensor& mask) {
  const Tensor query = call.tensor("query");
  if (query.dim() != 4) return false;
  const Flash flash(query, call.tensor("key"), call.tensor("value"), "BNSD", query.size(-1));
  if (!flash.fits() || !(call.real("dropout_p") >= 0 && call.real("dropout_p") < 1)) return false;
  return !mask.defined() ||
         (mask.scalar_type() == at::kBool && mask.device() == query.device() &&
          !call.flag("is_causal") && at::is_expandable_to(mask.sizes(), flash.scores_sizes()));
}

}  // namespace

bool can_attend(const Call& call) {
  for (const char* name : {"pse", "sink"}) {
    if (call.tensor(name).defined()) return false;
  }
  return fused_call(call).fits();
}

Results attention(const Call& call) {
  const auto [out, max, sum] = prepared(call).forward();
  return {out, max, sum};
}

Results attention_backward(const Call& call) {
  const auto [dquery, dkey, dvalue] = prepared(call).backward(
      call.tensor("grad"), call.tensor("out"), call.tensor("row_max"), call.tensor("row_sum"));
  return {dquery, dkey, dvalue, fresh(dquery, {0}), fresh(dquery, {0})};
}

// Here `attn_bias` is a mask of bool, which is true where a key is seen.
bool can_sdpa(const Call& call) {
  return !call.flag("return_debug_mask") && fits_flash(call, call.tensor("attn_bias"));
}

Results sdpa(const Call& call) {
  Sdpa sdpa(call);
  sdpa.show_only_with_statistics(call.tensor("attn_bias"));
  sdpa.draw_dropout();
  const Flash& flash = sdpa.flash;
  const auto [out, max, sum] = flash.forward();
  const auto [batch, heads, queries, keys] = flash.scores_sizes();
  const Tensor result = sdpa.turned(out);
  result.copy_(sdpa.without_blind_rows(result));
  return {result,
          logsumexp_of(max, sum),
          Tensor(),
          Tensor(),
          queries,
          keys,
          on_host(flash.dropout.seed),
          on_host(flash.dropout.offset),
          Tensor()};
}

Results sdpa_backward(const Call& call) {
  Sdpa sdpa(call);
  sdpa.show_only_with_statistics(call.tensor("attn_bias"));
  if (sdpa.flash.keep < 1) {
    sdpa.flash.dropout.seed = call.tensor("philox_seed").item<int64_t>();
    sdpa.flash.dropout.offset = call.tensor("philox_offset").item<int64_t>();
  }
  // With the logarithm of the whole sum for a maximum, the weights add up to one.
  const Tensor max = call.tensor("logsumexp").unsqueeze(-1);
  const auto [dquery, dkey, dvalue] =
      sdpa.flash.backward(sdpa.turned(sdpa.without_blind_rows(call.tensor("grad_out"))),
                          sdpa.turned(call.tensor("out")), max, fresh(max, {}).fill_(1));
  return {sdpa.turned(dquery), sdpa.turned(dkey), sdpa.turned(dvalue), Tensor()};
}

void choose_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Call call(op, arguments_of(op, *stack));
  const at::Context& context = at::globalContext();
  const Tensor query = call.tensor("query"), key = call.tensor("key");
  const bool is_plain = call.all_inputs([](const Tensor& each) {
    return each.is_privateuseone() && !each.is_nested() &&
           !each.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
  });
  if (!(context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP()) || !is_plain ||
      !fits_flash(call, call.tensor("attn_mask")) ||
      (query.size(1) != key.size(1) && !call.flag("enable_gqa")) ||
      !Flash::is_installed(/*for_packed=*/false)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  }
  const Tensor value = call.tensor("value");
  Tensor result;
  if (call.all_inputs(is_unobserved)) {
    common_device(op, call.values);  // For its checks.
    with_torch_errors([&] { result = FlashAttention::apply(query, key, value, &call); });
  } else {
    result = std::get<0>(at::_scaled_dot_product_fused_attention_overrideable(
        query, key, value, call["attn_mask"].toOptional<Tensor>(), call.real("dropout_p"),
        call.flag("is_causal"), /*return_debug_mask=*/false, call["scale"].toOptional<double>()));
  }
  torch::jit::drop(*stack, call.values.size());
  stack->emplace_back(std::move(result));
}

}  // namespace npu::ops::aclnn
