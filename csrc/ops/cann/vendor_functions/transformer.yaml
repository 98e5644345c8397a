# The functions of libopapi_transformer.so. README.md explains a row.

FlashAttentionScore:
  parameters: Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? drops, Tensor? padding,
    Tensor? mask, int64[]? prefix, double scale, double keep, int64 before, int64 after,
    int64 heads, str layout, int64 precision, int64 sparse_mode, Tensor! top, Tensor! total,
    Tensor! softmax, Tensor! out

FlashAttentionScoreGrad:
  parameters: Tensor q, Tensor k, Tensor v, Tensor grad, Tensor? bias, Tensor? drops,
    Tensor? padding, Tensor? mask, Tensor? top, Tensor? total, Tensor? softmax, Tensor? out,
    int64[]? prefix, double scale, double keep, int64 before, int64 after, int64 heads, str layout,
    int64 precision, int64 sparse_mode, Tensor! dq, Tensor! dk, Tensor! dv, Tensor! dbias

FlashAttentionVarLenScore:
  parameters: Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? drops, Tensor? padding,
    Tensor? mask, int64[]? prefix, int64[] query_ends, int64[] key_ends, double scale, double keep,
    int64 before, int64 after, int64 heads, str layout, int64 precision, int64 sparse_mode,
    Tensor! top, Tensor! total, Tensor! softmax, Tensor! out

FlashAttentionUnpaddingScoreGrad:
  parameters: Tensor q, Tensor k, Tensor v, Tensor grad, Tensor? bias, Tensor? drops,
    Tensor? padding, Tensor? mask, Tensor top, Tensor total, Tensor? softmax, Tensor out,
    int64[]? prefix, int64[] query_ends, int64[] key_ends, double scale, double keep, int64 before,
    int64 after, int64 heads, str layout, int64 precision, int64 sparse_mode, Tensor! dq,
    Tensor! dk, Tensor! dv, Tensor! dbias

FlashAttentionVarLenScoreV4:
  parameters: Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? drops, Tensor? padding,
    Tensor? mask, int64[]? prefix, int64[] query_ends, int64[] key_ends, double scale, double keep,
    int64 before, int64 after, int64 heads, str layout, int64 precision, int64 sparse_mode,
    str softmax_layout, Tensor! top, Tensor! total, Tensor! softmax, Tensor! out

FlashAttentionUnpaddingScoreGradV4:
  parameters: Tensor q, Tensor k, Tensor v, Tensor grad, Tensor? bias, Tensor? drops,
    Tensor? padding, Tensor? mask, Tensor top, Tensor total, Tensor? softmax, Tensor out,
    int64[]? prefix, int64[] query_ends, int64[] key_ends, double scale, double keep, int64 before,
    int64 after, int64 heads, str layout, int64 precision, int64 sparse_mode, Tensor! dq,
    Tensor! dk, Tensor! dv, Tensor! dbias, str softmax_layout

RotaryPositionEmbedding:
  parameters: Tensor x, Tensor cos, Tensor sin, int64 mode, Tensor! out

RotaryPositionEmbeddingGrad:
  parameters: Tensor grad, Tensor cos, Tensor sin, Tensor? x, int64 mode, Tensor! dx, Tensor!? dcos,
    Tensor!? dsin

GroupedMatmulV4:
  parameters: Tensor[] x, Tensor[] weight, Tensor[]? bias, Tensor[]? scale, Tensor[]? offset,
    Tensor[]? antiquant_scale, Tensor[]? antiquant_offset, Tensor[]? per_token_scale,
    Tensor? group_list, Tensor[]? activation_input, Tensor[]? activation_quant_scale,
    Tensor[]? activation_quant_offset, int64 split_item, int64 group_type, int64 group_list_type,
    int64 act_type, Tensor[]! out, Tensor[]!? activation_feature, Tensor[]!? dyn_quant_scale
  dtypes: {x: floats, bias: number_type(x), group_list: int64}
  # The vendor also has quantised forms, activations, and lists of inputs and of outputs.
  limits:
    - x.size() == 1 && x[0].rank() == 2 && out.size() == 1 && between(split_item, 2, 3)
    - scale.empty() && offset.empty() && antiquant_scale.empty() && antiquant_offset.empty()
    - per_token_scale.empty() && activation_input.empty() && act_type == 0
    - group_list.rank() == 1 && between(group_list.count(), 1, 1024)
    - (group_type == 0 || group_type == 2) && between(group_list_type, 0, 1)
    - weight[0].rank() == 2 + (group_type == 0 && weight.size() == 1)
    - group_type == 2 || group_list.count() == count_matrices(weight)
    - group_type == 2 || (not is_transposed(x[0]) && x[0].sizes[1] < 65536)
    - group_type == 0 || (x[0].strides[0] == 1 && x[0].strides[1] == x[0].sizes[0])
    - group_type == 0 || (x[0].sizes[0] < 65536 && not is_transposed(weight[0]) && bias.empty())
    - group_type == 0 || (weight.size() == 1 && group_list.count() == count_matrices(out))
    - weight[0].sizes[-1 - is_transposed(weight[0])] < 65536
  meaning: Results{multiply_groups(x[0], weight, bias, group_list, group_type,
    group_list_type, out[0]), Tensors{}, Tensors{}}

MoeTokenPermute:
  parameters: Tensor tokens, Tensor indices, int64 num_out_tokens, bool padded_mode,
    Tensor! permute_tokens, Tensor! sorted_indices
  dtypes: {tokens: floats int8, indices: indexes, sorted_indices: int32}
  limits:
    - not padded_mode && tokens.rank() == 2 && between(indices.rank(), 1, 2)
    - indices.sizes[0] == tokens.sizes[0] && indices.count() < (1 << 24) - 1
    - indices.rank() == 1 || indices.sizes[1] <= 512
  meaning: permute_tokens_by(tokens, indices, num_out_tokens)

MoeTokenUnpermute:
  parameters: Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs, bool padded_mode,
    int64[]? restore_shape, Tensor! out
  dtypes: {permuted_tokens probs: floats, sorted_indices: int32}
  limits:
    - not padded_mode && permuted_tokens.rank() == 2 && sorted_indices.rank() == 1
    - not probs || (probs.rank() == 2 && probs.sizes[1] <= 512)
  meaning: unpermute(permuted_tokens, sorted_indices, probs)

MoeTokenUnpermuteGrad:
  parameters: Tensor permute_tokens, Tensor unpermuted_tokens_grad, Tensor sorted_indices,
    Tensor? probs, bool padded_mode, int64[]? restore_shape, Tensor! permuted_tokens_grad,
    Tensor! probs_grad
  dtypes: {permute_tokens probs probs_grad: floats, sorted_indices: int32}
  limits:
    - not padded_mode && permute_tokens.rank() == 2 && sorted_indices.rank() == 1
    - not probs || (probs.rank() == 2 && probs.sizes[1] <= 512 && probs_grad.type == probs.type)
  meaning: unpermute_backward(permute_tokens, unpermuted_tokens_grad, sorted_indices, probs)
