title: Fused operators
rows:
  - operators: npu::_attention
    dtypes: floats
    kernel: attention
    when: [can_attend]
    samples: attentions
  - operators: npu::_attention_backward
    dtypes: floats
    kernel: attention_backward
    when: [can_attend]
    samples: attention_gradients
  - operators: npu::npu_rms_norm
    dtypes: floats
    kernel: rms_norm
    when: [can_rms_norm]
    samples: rms_norms
  - operators: npu::npu_add_rms_norm
    dtypes: floats
    kernel: add_rms_norm
    when: [can_rms_norm]
    samples: "[(r(*each[0].shape), *each) for each in rms_norms(r)]"
  - operators: npu::npu_rms_norm_backward
    dtypes: floats
    kernel: rms_norm_backward
    when: [can_rms_norm]
    samples: rms_norm_gradients
  - operators: npu::npu_swiglu
    dtypes: floats
    kernel: swiglu
    when: [can_swiglu]
    samples: "[(r(3, 64), -1), (r(32, 4).T, 0)]"
  - operators: npu::npu_swiglu_backward
    dtypes: floats
    kernel: swiglu_backward
    when: [can_swiglu]
    samples: "[(r(3, 32), r(3, 64), -1), (r(2, 32), r(4, 32), 0)]"
  - operators: npu::npu_rotary_mul
    dtypes: floats
    kernel: rotary
    when: [can_rotate]
    samples: rotations
  - operators: npu::_rotary_mul_input_backward
    dtypes: floats
    kernel: rotary_backward
    when: [can_rotate]
    samples: rotations
  - operators: npu::npu_rotary_mul_backward
    dtypes: floats
    kernel: rotary_backward
    when: [can_rotate]
    samples: "[(r(*each[0].shape), *each) for each in rotations(r)]"
  - operators: npu::_cross_entropy
    dtypes: floats
    kernel: cross_entropy
    when: [has_data, is_on_device]
    samples: cross_entropies
  - operators: npu::_cross_entropy_backward
    dtypes: floats
    kernel: cross_entropy_backward
    when: [has_data, is_on_device, 'call.real("smoothing") == 0']
    samples: "[(r(6).float(), x.log_softmax(1), *rest) for x, *rest in cross_entropies(r)]"
  - operators: npu::npu_moe_token_permute
    dtypes: floats
    kernel: permute_tokens
    when: [can_permute_tokens]
    samples: "[(r(6, 8), r.index(4, *k), n) for k in ((6,), (6, 2)) for n in (None, 5)]"
  - operators: npu::npu_moe_token_unpermute
    dtypes: floats
    kernel: unpermute_tokens
    when: [can_unpermute_tokens]
    samples: unpermutations
  - operators: npu::npu_moe_token_unpermute_grad
    dtypes: floats
    kernel: unpermute_tokens_backward
    when: [can_unpermute_tokens]
    samples: "[(x, r(len(x if p is None else p), 8), i, p) for x, i, p in unpermutations(r)]"
  - operators: npu::_grouped_rows
    dtypes: floats
    kernel: multiply_groups
    when: [can_multiply_groups]
    samples: >-
      [(r(9, 8), [w], b, *g) for g in GROUPS for w, b in ((r(3, 8, 4), []), (r(3, 4, 8).mT, [r(3,
      4)]))]
  - operators: npu::_grouped_contraction
    dtypes: floats
    kernel: multiply_groups
    when: [can_multiply_groups]
    samples: "[(x, r(9, 4), *g) for g in GROUPS for x in (r(9, 8).T, r(1, 9))]"
  - operators: _grouped_mm
    dtypes: floats
    kernel: multiply_groups
    when: [can_multiply_groups]
    samples: >-
      [(a, b, torch.tensor([8, 8, 16]).int()) for a, b in ((r(16, 8), r(3, 8, 8).mT), (r(16, 8).T,
      r(16, 8)))]
