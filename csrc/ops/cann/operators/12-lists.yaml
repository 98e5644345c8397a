title: Lists of tensors, and optimizers
# The lengths are the longest lists that one launch takes: in place, and otherwise.
rows:
  - operators: _foreach_add.Scalar _foreach_add_.Scalar
    dtypes: floats
    foreach: ForeachAddScalarV2(self, real(scalar), out)
    lengths: [48, 24]
    samples: lists(r, 1, 1e-8)
  - operators: _foreach_add.List _foreach_add_.List
    dtypes: floats
    foreach: ForeachAddListV2(self, other, real(alpha), out)
    lengths: [24, 16]
    samples: lists(r, 2, 0.1)
  - operators: _foreach_sub.List _foreach_sub_.List
    dtypes: floats
    foreach: ForeachSubListV2(self, other, real(alpha), out)
    lengths: [24, 16]
    samples: lists(r, 2, 0.1)
  - operators: _foreach_mul.Scalar _foreach_mul_.Scalar
    dtypes: floats
    foreach: ForeachMulScalarV2(self, real(scalar), out)
    lengths: [48, 24]
    samples: lists(r, 1, 0.999)
  - operators: _foreach_mul.Tensor _foreach_mul_.Tensor
    dtypes: floats
    foreach: ForeachMulScalar(self, list_factor(other, self[0]), out)
    lengths: [48, 24]
    when: [can_scale_lists]
    samples: "[(*each[:1], x) for each in lists(r, 1) for x in (r(), r().float())]"
  - operators: _foreach_mul.List _foreach_mul_.List
    dtypes: floats
    foreach: ForeachMulList(self, other, out)
    lengths: [48, 24]
    samples: lists(r, 2)
  - operators: _foreach_div.Scalar _foreach_div_.Scalar
    dtypes: floats
    foreach: ForeachDivScalarV2(self, real(scalar), out)
    lengths: [48, 24]
    samples: lists(r, 1, 0.3)
  - operators: _foreach_div.ScalarList _foreach_div_.ScalarList
    dtypes: floats
    foreach: ForeachDivScalarList(self, piece.of(scalars), out)
    lengths: [48, 24]
    samples: with_numbers(lists(r, 1))
  - operators: _foreach_addcmul.Scalar _foreach_addcmul_.Scalar
    dtypes: floats
    foreach: ForeachAddcmulScalarV2(self, tensor1, tensor2, real(value), out)
    lengths: [16, 12]
    samples: lists(r, 3, 0.001)
  - operators: _foreach_addcdiv.Scalar _foreach_addcdiv_.Scalar
    dtypes: floats
    foreach: ForeachAddcdivScalarV2(self, tensor1, tensor2, real(value), out)
    lengths: [16, 12]
    samples: lists(r, 3, -0.1)
  - operators: _foreach_lerp.Scalar _foreach_lerp_.Scalar
    dtypes: floats
    foreach: ForeachLerpScalar(self, tensors1, real(weight), out)
    lengths: [24, 16]
    samples: lists(r, 2, 0.1)
  - operators: _foreach_sqrt _foreach_sqrt_
    dtypes: floats
    foreach: ForeachSqrt(self, out)
    lengths: [48, 24]
    samples: lists(r, 1)
  - operators: _foreach_maximum.List _foreach_maximum_.List
    dtypes: floats
    foreach: ForeachMaximumList(self, other, out)
    lengths: [24, 16]
    samples: lists(r, 2)
  - operators: _foreach_zero_
    dtypes: floats int32
    foreach: ForeachZeroInplace(out)
    lengths: [48, 48]
    samples: lists(r, 1)
  - operators: _foreach_addcdiv.ScalarList _foreach_addcdiv_.ScalarList
    dtypes: floats
    kernel: addcdiv_lists
    when: [can_take_lists]
    samples: with_numbers(lists(r, 3))
  - operators: _foreach_norm.Scalar
    dtypes: floats
    kernel: list_norms
    when:
      - can_take_lists
      - ord.toDouble() == 1 || ord.toDouble() == 2
      - "!dtype || dtype == self[0].scalar_type()"
    samples: "[*lists(r, 1, 2), *lists(r, 1, 1)]"
  - operators: _foreach_copy_
    dtypes: floats indices int8 uint8 bool
    kernel: copy_lists
    when: [can_copy_lists]
    samples: "[*lists(r, 2), ([r(3), r(2, 2)], [r(3).float(), r(2, 2).float()])]"
  - operators: _fused_adam_ _fused_adam_.tensor_lr _fused_adamw_ _fused_adamw_.tensor_lr
    dtypes: floats
    kernel: adam
    when: [can_step]
    samples: adam_steps
  - operators: _fused_sgd_ _fused_sgd_.tensor_lr
    dtypes: floats
    kernel: sgd
    when: [can_step]
    samples: sgd_steps
    sample_dtypes: float32  # In half precision, the CPU's kernel is wrong.
  - operators: _amp_foreach_non_finite_check_and_unscale_
    dtypes: floats float64
    kernel: unscale
    when: [can_unscale]
    samples: unscalings
  - operators: _amp_update_scale_
    dtypes: float32
    kernel: update_scale
    when: [can_update_scale]
    samples: scale_updates
