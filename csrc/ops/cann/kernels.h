// The kernels that are too long for a row of the table, and the conditions under which they apply.
// A condition reads no data and uses no device, since strict mode asks it on the host driver.
// A kernel writes to no argument before its last vendor's operator has been found, since the call
// falls back if that is missing.
#pragma once

#include "ops/cann/pointwise.h"

namespace npu::ops::aclnn {

using Kernel = Results(const Call&);
using Condition = bool(const Call&);

// conditions.cpp
Condition has_data, has_one_dtype, has_data_of_one_dtype, has_bool_mask, fits_factor, can_subtract,
    can_raise, has_bound, has_known_approximation;

// copies.cpp
Kernel fill, arange, cat, read_number, equal;
Condition can_cat;
bool can_copy(const Tensor& destination, const Tensor& source);
void copy(const Tensor& destination, const Tensor& source);

// reductions.cpp
Kernel sum, mean, vector_norm, amax, amin, argmax, argmin, all, any, cumsum;
Condition can_sum, can_average, can_take_norm, names_dimensions;

// indexing.cpp
Kernel index_select, gather, scatter, scatter_add, index, index_put, embedding_backward, tril, triu;
Condition can_select, can_scatter, can_index, can_index_put, can_embed;

// products.cpp
Kernel mm, bmm, dot, addmm, baddbmm, addmv;
Condition can_dot;

// layers.cpp
Kernel softmax, softmax_backward, nll_loss, nll_loss_backward, layer_norm, layer_norm_backward;
Condition can_softmax, can_take_loss, can_normalize;

// random.cpp
Kernel normal, uniform, bernoulli, dropout;
Condition has_valid_distribution;

// optimizer.cpp
Kernel adamw, unscale, update_scale;
Condition can_step, can_unscale;

// fused.cpp
Kernel rms_norm, add_rms_norm, rms_norm_backward, swiglu, swiglu_backward, rotary, rotary_backward;
Condition can_rms_norm, can_swiglu, can_rotate;

// attention.cpp
Kernel attention, attention_backward, sdpa, sdpa_backward;
Condition can_attend, can_sdpa;
void choose_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace npu::ops::aclnn
