// npu_fusion_attention and scaled_dot_product_attention on the vendor's kernels.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_fused_attention_overrideable.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "core/graph/capture.h"
#include "ops/cann/causal_mask.h"
#include "ops/cann/flash.h"
#include "ops/cann/kernels.h"

namespace npu::ops::aclnn {
namespace {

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
    } else if (Tensor seen = call.tensor("attn_bias"); seen.defined()) {
      while (seen.dim() < 4) seen = seen.unsqueeze(0);
      const auto [batch, heads, queries, keys] = flash.scores_sizes();
      // A query that sees nothing is shown everything, and gets zeros afterwards. That keeps its
      // statistics finite.
      blind_ = seen.any(-1, /*keepdim=*/true).logical_not_();
      flash.mask = (seen | blind_).logical_not_().expand({-1, -1, queries, keys});
    }
  }

  // To the vendor's layout, and back.
  Tensor turned(In tensor) const { return by_position_ ? tensor.transpose(1, 2) : tensor; }
  Tensor without_blind_rows(In tensor) const {
    return blind_.defined() ? at::where(blind_, 0, tensor) : tensor;
  }

 private:
  const bool by_position_;
  Tensor blind_;

 public:
  Flash flash;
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
  Flash& flash = sdpa.flash;
  if (flash.keep < 1) {
    const DeviceIndex device = flash.query.device().index();
    if (const auto capture = current_capture(device)) {
      capture->refuse("Dropout in the vendor's attention",
                      "Its seed passes through the host, so every replay would use one mask.");
    }
    flash.dropout = draw_position(std::nullopt, device);
  }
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
  Tensor result = std::get<0>(at::_scaled_dot_product_fused_attention_overrideable(
      query, key, call.tensor("value"), call["attn_mask"].toOptional<Tensor>(),
      call.real("dropout_p"), call.flag("is_causal"), /*return_debug_mask=*/false,
      call["scale"].toOptional<double>()));
  torch::jit::drop(*stack, call.values.size());
  stack->emplace_back(std::move(result));
}

}  // namespace npu::ops::aclnn
