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

GroupedMatmulV5:
  parameters: Tensor[] x, Tensor[] weight, Tensor[]? bias, Tensor[]? scale, Tensor[]? offset,
    Tensor[]? antiquant_scale, Tensor[]? antiquant_offset, Tensor[]? per_token_scale,
    Tensor? group_list, Tensor[]? activation_input, Tensor[]? activation_quant_scale,
    Tensor[]? activation_quant_offset, int64 split_item, int64 group_type, int64 group_list_type,
    int64 act_type, int64[]? tuning_config, Tensor[]! out, Tensor[]!? activation_feature,
    Tensor[]!? dyn_quant_scale

MoeTokenPermute:
  parameters: Tensor tokens, Tensor indices, int64 num_out_tokens, bool padded_mode,
    Tensor! permute_tokens, Tensor! sorted_indices

MoeTokenPermuteGrad:
  parameters: Tensor permuted_output_grad, Tensor sorted_indices, int64 num_topk, bool padded_mode,
    Tensor! out

MoeTokenUnpermute:
  parameters: Tensor permuted_tokens, Tensor sorted_indices, Tensor? probs, bool padded_mode,
    int64[]? restore_shape, Tensor! out

MoeTokenUnpermuteGrad:
  parameters: Tensor permute_tokens, Tensor unpermuted_tokens_grad, Tensor sorted_indices,
    Tensor? probs, bool padded_mode, int64[]? restore_shape, Tensor! permuted_tokens_grad,
    Tensor! probs_grad

MoeTokenPermuteWithRoutingMap:
  parameters: Tensor tokens, Tensor routing_map, Tensor? probs, int64 num_out_tokens,
    bool drop_and_pad, Tensor! permute_tokens, Tensor!? permute_probs, Tensor! sorted_indices

MoeTokenPermuteWithRoutingMapGrad:
  parameters: Tensor permuted_token_output_grad, Tensor? permuted_probs_output_grad,
    Tensor sorted_indices, Tensor? routing_map, int64 num_experts, int64 tokens_num,
    bool drop_and_pad, Tensor! tokens_grad, Tensor!? probs_grad

MoeTokenUnpermuteWithRoutingMap:
  parameters: Tensor permuted_tokens, Tensor sorted_indices, Tensor? routing_map, Tensor? probs,
    bool padded_mode, int64[]? restore_shape, Tensor! unpermuted_tokens, Tensor! out_index,
    Tensor! permute_token_id, Tensor! permute_probs
