title: Norms, losses and attention
rows:
  - operators: native_layer_norm
    dtypes: floats
    kernel: layer_norm
    when: [can_normalize]
    samples: layer_norms
  - operators: native_layer_norm_backward
    dtypes: floats
    kernel: layer_norm_backward
    when: [can_normalize]
    samples: layer_norm_gradients
  - operators: native_batch_norm _native_batch_norm_legit
    dtypes: floats
    kernel: batch_norm
    when: [can_batch_norm]
    samples: batch_norms
  - operators: native_batch_norm_backward
    dtypes: floats
    kernel: batch_norm_backward
    when: [can_batch_norm]
    samples: batch_norm_gradients
  - operators: native_group_norm
    dtypes: floats
    kernel: group_norm
    when: [can_group_norm]
    samples: group_norms
  - operators: native_group_norm_backward
    dtypes: floats
    kernel: group_norm_backward
    when: [can_group_norm]
    samples: group_norm_gradients
  - operators: nll_loss_forward
    dtypes: floats
    kernel: nll_loss
    when: [can_take_loss]
    samples: class_losses(r, 6)
  - operators: nll_loss_backward
    dtypes: floats
    kernel: nll_loss_backward
    when: [can_take_loss]
    samples: class_loss_gradients(r, torch.ops.aten.nll_loss_forward, 6)
  - operators: nll_loss2d_forward
    dtypes: floats
    kernel: nll_loss
    when: [can_take_loss]
    samples: class_losses(r, 2, 1, 3)
  - operators: nll_loss2d_backward
    dtypes: floats
    kernel: nll_loss_backward
    when: [can_take_loss]
    samples: class_loss_gradients(r, torch.ops.aten.nll_loss2d_forward, 2, 1, 3)
  - operators: mse_loss
    dtypes: floats
    kernel: mse_loss
    when: [can_compare]
    samples: distances
  - operators: mse_loss_backward
    dtypes: floats
    kernel: mse_loss_backward
    when: [can_compare]
    samples: gradients(r, torch.ops.aten.mse_loss, distances)
  - operators: smooth_l1_loss
    dtypes: floats
    kernel: smooth_l1_loss
    when: [can_compare, beta > 0]
    samples: distances(r, 0.5)
  - operators: smooth_l1_loss_backward
    dtypes: floats
    kernel: smooth_l1_loss_backward
    when: [can_compare, beta > 0]
    samples: "gradients(r, torch.ops.aten.smooth_l1_loss, lambda r: distances(r, 0.5))"
  - operators: binary_cross_entropy
    dtypes: floats
    kernel: binary_cross_entropy
    when: [can_compare, has_one_dtype, self.sizes() == target.sizes()]
    samples: binary_losses
  - operators: binary_cross_entropy_backward
    dtypes: floats
    kernel: binary_cross_entropy_backward
    when: [can_compare, has_one_dtype, self.sizes() == target.sizes()]
    samples: gradients(r, torch.ops.aten.binary_cross_entropy, binary_losses)
  - operators: _scaled_dot_product_fused_attention_overrideable
    dtypes: floats
    kernel: sdpa
    when: [can_sdpa]
    check: attends(r, backward=False)
  - operators: _scaled_dot_product_fused_attention_overrideable_backward
    dtypes: floats
    kernel: sdpa_backward
    when: [can_sdpa]
    check: attends(r, backward=True)
