#include <ATen/MemoryOverlap.h>
#include <ATen/ops/ones_like.h>

#include <cfloat>

#include "ops/cann/kernels.h"
#include "ops/cann/model_step.h"

namespace npu::ops::aclnn {
namespace {

std::optional<at::Generator> generator_for(const Call& call) {
  if (call.is_in_place()) at::assert_no_internal_overlap(call.self());
  return call["generator"].toOptional<at::Generator>();
}

void fill_uniformly(const Call& call, const Tensor& numbers, double from, double to) {
  fill_randomly(numbers, generator_for(call), [=](const Tensor& target, RandomPosition position) {
    InplaceUniform(target, from, to, position.seed, position.offset);
  });
}

// True with this probability. The numbers are fp32, since half precision has too few.
Tensor coin_tosses(const Call& call, double probability) {
  const Tensor like = call.first(), numbers = fresh(like, like.sizes(), at::kFloat);
  fill_uniformly(call, numbers, 0, 1);
  return numbers.lt(probability == 1 ? INFINITY : probability);
}

}  // namespace

bool has_valid_distribution(const Call& call) {
  if (!call["p"].isNone()) return call.real("p") >= 0 && call.real("p") <= 1;
  if (!call["std"].isNone()) return call.real("std") >= 0;
  return call.real("from") <= call.real("to") && call.real("to") - call.real("from") <= FLT_MAX;
}

Results normal(const Call& call) {
  const double mean = call.real("mean"), deviation = call.real("std");
  fill_randomly(call.self(), generator_for(call),
                [=](const Tensor& target, RandomPosition position) {
                  InplaceNormal(target, mean, deviation, position.seed, position.offset);
                });
  return {call.self()};
}

Results uniform(const Call& call) {
  fill_uniformly(call, call.self(), call.real("from"), call.real("to"));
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
