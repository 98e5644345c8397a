// npu_fusion_attention and scaled_dot_product_attention on the vendor's kernels.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_fused_attention_overrideable.h>
#include <ATen/ops/atleast_1d.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/basic_ops.h>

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
  if (!Flash::is_installed(flash.is_packed())) {
    throw ops_error(Code::kNotFound, "The installed CANN lacks the kernels for attention.");
  }
  if (flash.sparse_mode >= Flash::kCausal) {
    check_causal_mask(flash.mask);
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
  explicit Sdpa(const Call& call)
      : by_position_(call.tensor("query").stride(1) < call.tensor("query").stride(2)),
        flash(turned(call.tensor("query")), turned(call.tensor("key")),
              turned(call.tensor("value")), by_position_ ? "BSND" : "BNSD",
              call.tensor("query").size(-1)) {
    flash.scale = call["scale"].toOptional<double>().value_or(1 / std::sqrt(flash.head_size));
    flash.keep = 1 - call.real("dropout_p");
    if (call.flag("is_causal")) {
      flash.mask = causal_mask(flash.query.device().index());
      flash.sparse_mode = Flash::kCausal;
      flash.after = 0;
    }
  }

  // The vendor's kernel gives zeros for a query that sees nothing.
  void show_only(const Tensor& seen) {
    if (!seen.defined()) return;
    flash.mask = for_all_scores(seen.logical_not());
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

// Keeps the vendor's own statistics and mask for backward. ATen's operator would have them
// converted in both directions.
struct FlashAttention : torch::autograd::Function<FlashAttention> {
  struct Options : torch::CustomClassHolder {
    explicit Options(const Sdpa& call) : sdpa(call) {
      Flash& flash = sdpa.flash;
      flash.query = flash.key = flash.value = flash.mask = Tensor();  // Autograd keeps these.
    }
    Sdpa sdpa;
  };

  static Tensor forward(AutogradContext* context, In query, In key, In value, const Sdpa* sdpa) {
    std::array<Tensor, 3> results;
    with_torch_errors([&] { results = sdpa->flash.forward(); });
    const auto& [turned_out, max, sum] = results;
    // As no view, so that it may be changed in place.
    const Tensor out = sdpa->turned(turned_out).variable_data();
    context->save_for_backward({query, key, value, out, max, sum, sdpa->flash.mask});
    context->saved_data["options"] = c10::IValue::make_capsule(c10::make_intrusive<Options>(*sdpa));
    return out;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    Sdpa sdpa = static_cast<Options&>(*context->saved_data["options"].toCapsule()).sdpa;
    const variable_list saved = context->get_saved_variables();
    Flash& flash = sdpa.flash;
    flash.mask = saved[6];
    variable_list found;
    {
      const c10::AutoGradMode without_graph(false);
      flash.query = sdpa.turned(saved[0]), flash.key = sdpa.turned(saved[1]);
      flash.value = sdpa.turned(saved[2]);
      with_torch_errors([&] {
        for (In each :
             flash.backward(sdpa.turned(grads[0]), sdpa.turned(saved[3]), saved[4], saved[5])) {
          found.push_back(sdpa.turned(each).variable_data());
        }
      });
    }
    if (c10::GradMode::is_enabled()) {
      for (Tensor& each : found) each.requires_grad_();
      found =
          torch::autograd::DelayedError(
              "scaled_dot_product_attention has no second derivative on the vendor's kernel. Use "
              "sdpa_kernel(SDPBackend.MATH).",
              3)
              .apply(std::move(found));
    }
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
  return !call.flag("by_token") && fused_call(call).fits();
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
  const auto on_host = [](uint64_t value) {
    return at::scalar_tensor(static_cast<int64_t>(value), at::kLong);
  };
  const Tensor result = sdpa.turned(out);
  result.copy_(sdpa.without_blind_rows(result));
  const Tensor logsumexp = sum.select(-1, 0).log().add_(max.select(-1, 0));
  return {result,
          logsumexp,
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
    std::optional<Sdpa> sdpa;
    with_torch_errors([&] {
      const c10::AutoGradMode without_graph(false);
      sdpa.emplace(call).show_only(call.tensor("attn_mask"));
      sdpa->draw_dropout();
    });
    result = FlashAttention::apply(query, key, value, &*sdpa);
  } else {
    result = std::get<0>(at::_scaled_dot_product_fused_attention_overrideable(
        query, key, value, call["attn_mask"].toOptional<Tensor>(), call.real("dropout_p"),
        call.flag("is_causal"), /*return_debug_mask=*/false, call["scale"].toOptional<double>()));
  }
  torch::jit::drop(*stack, call.values.size());
  stack->emplace_back(std::move(result));
}

}  // namespace npu::ops::aclnn
