title: Logic
rows:
  - operators: eq.Tensor eq.Scalar
    dtypes: usual
    elementwise: compare(x, EqScalar, EqTensor)
    promotion: compare
    samples: comparisons
  - operators: ne.Tensor ne.Scalar
    dtypes: usual
    elementwise: compare(x, NeScalar, NeTensor)
    promotion: compare
    samples: comparisons
  - operators: lt.Tensor lt.Scalar
    dtypes: usual
    elementwise: compare(x, LtScalar, LtTensor)
    promotion: compare
    samples: comparisons
  - operators: le.Tensor le.Scalar
    dtypes: usual
    elementwise: compare(x, LeScalar, LeTensor)
    promotion: compare
    samples: comparisons
  - operators: gt.Tensor gt.Scalar
    dtypes: usual
    elementwise: compare(x, GtScalar, LtTensor, /*swaps=*/true)
    promotion: compare
    samples: comparisons
  - operators: ge.Tensor ge.Scalar
    dtypes: usual
    elementwise: compare(x, GeScalar, LeTensor, /*swaps=*/true)
    promotion: compare
    samples: comparisons
  - operators: isnan
    dtypes: usual
    elementwise: NeTensor(self, self, out)
    promotion: compare
    samples: unary
  - operators: isneginf
    dtypes: floats float64
    elementwise: EqScalar(self, -INFINITY, out)
    promotion: compare
    samples: unary
  - operators: isposinf
    dtypes: floats float64
    elementwise: EqScalar(self, INFINITY, out)
    promotion: compare
    samples: unary
  - operators: bitwise_and.Tensor
    dtypes: integers bool
    elementwise: BitwiseAndTensor(self, other, out)
    samples: r.pairs()
  - operators: bitwise_or.Tensor
    dtypes: integers bool
    elementwise: BitwiseOrTensor(x.expanded(0), other, out)
    samples: r.pairs()
  - operators: bitwise_xor.Tensor
    dtypes: integers bool
    elementwise: BitwiseXorTensor(self, other, out)
    samples: r.pairs()
  - operators: bitwise_not
    dtypes: integers bool
    elementwise: BitwiseNot(self, out)
    samples: unary
  - operators: logical_and
    dtypes: usual
    elementwise: BitwiseAndTensor(self, other, out)
    promotion: to_bool
    samples: r.pairs()
  - operators: logical_or
    dtypes: usual
    elementwise: BitwiseOrTensor(x.expanded(0), other, out)
    promotion: to_bool
    samples: r.pairs()
  - operators: logical_xor
    dtypes: usual
    elementwise: BitwiseXorTensor(self, other, out)
    promotion: to_bool
    samples: r.pairs()
  - operators: logical_not
    dtypes: usual
    elementwise: BitwiseNot(self, out)
    promotion: to_bool
    samples: unary
  - operators: where.self
    dtypes: usual
    elementwise: SWhere(condition, self, other, out)
    when: [has_bool_mask]
    samples: "[(r.mask(5), *each) for each in r.pairs()]"
  - operators: masked_fill_.Scalar
    dtypes: usual -float64 -int16 -uint8
    kernel: fill_by_mask
    when: [can_fill_by_mask]
    samples: >-
      [(r(2, 0), r.mask(0), 1), (r(), r.mask(), r.extremes().nan_to_num(0, 0).min().item())]
  - operators: masked_fill_.Scalar masked_fill_.Tensor
    dtypes: usual
    elementwise: masked_fill(x)
    promotion: keep
    when: [has_bool_mask]
    samples: "[(x, r.mask(4, 1), value) for x in r.layouts() for value in (1, r())]"
  - operators: equal
    dtypes: usual
    kernel: equal
    samples: "[*r.pairs(), (x := r(3, 4), x.clone()), (r(9), r(9))]"
  - operators: _assert_async _assert_async.msg
    dtypes: usual
    kernel: assert_nonzero
    when: [self.numel() == 1]
    samples: "[(r.positive(),), (r.positive(1), 'A number is 0.')]"
