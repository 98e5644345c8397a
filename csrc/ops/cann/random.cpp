#include <ATen/MemoryOverlap.h>

#include <cfloat>

#include "core/generator.h"
#include "ops/cann/kernels.h"

namespace npu::ops::aclnn {
namespace {

RandomPosition position_for(const Call& call) {
  if (call.is_in_place()) at::assert_no_internal_overlap(call.self());
  return draw_position(call["generator"].toOptional<at::Generator>(),
                       call.first().device().index());
}

// True with this probability. The numbers are fp32, since half precision has too few.
Tensor coin_tosses(const Call& call, double probability) {
  const Tensor like = call.first(), numbers = fresh(like, like.sizes(), at::kFloat);
  const auto [seed, offset] = position_for(call);
  InplaceUniform(numbers, 0, 1, seed, offset);
  return numbers.lt(probability == 1 ? INFINITY : probability);
}

}  // namespace

bool has_valid_distribution(const Call& call) {
  if (!call["p"].isNone()) return call.real("p") >= 0 && call.real("p") <= 1;
  if (!call["std"].isNone()) return call.real("std") >= 0;
  return call.real("from") <= call.real("to") && call.real("to") - call.real("from") <= FLT_MAX;
}

Results normal(const Call& call) {
  const auto [seed, offset] = position_for(call);
  InplaceNormal(call.self(), call.real("mean"), call.real("std"), seed, offset);
  return {call.self()};
}

Results uniform(const Call& call) {
  const auto [seed, offset] = position_for(call);
  InplaceUniform(call.self(), call.real("from"), call.real("to"), seed, offset);
  return {call.self()};
}

Results bernoulli(const Call& call) {
  return {call.self().copy_(coin_tosses(call, call.real("p")))};
}

// The vendor's own dropout packs its mask into bits, and PyTorch promises one of bool.
Results dropout(const Call& call) {
  const Tensor input = call.tensor("input");
  if (!call["train"].toOptional<bool>().value_or(true)) {
    return {input.clone(), at::ones_like(input, at::kBool)};
  }
  const double kept = 1 - call.real("p");
  const Tensor mask = coin_tosses(call, kept);
  return {input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept), mask};
}

}  // namespace npu::ops::aclnn
