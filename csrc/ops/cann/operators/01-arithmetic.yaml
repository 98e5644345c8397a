title: Arithmetic
rows:
  - operators: add.Tensor
    dtypes: usual
    elementwise: add(x)
    when: [fits_factor]
    samples: sums_of_two
  - operators: sub.Tensor
    dtypes: numbers
    elementwise: subtract(x)
    when: [can_subtract]
    samples: sums_of_two
  - operators: rsub.Tensor
    dtypes: numbers
    elementwise: Sub(x.unrounded(1), x.unrounded(0), alpha, out)
    when: [can_subtract]
    samples: sums_of_two
  - operators: mul.Tensor
    dtypes: usual
    elementwise: multiply(x)
    samples: "[*arithmetic(r), *scalings(r, 1)]"
  - operators: mul.Tensor
    dtypes: complex64
    elementwise: Mul(self, other, out)
    when: [has_one_dtype, is_on_device]
    samples: r.pairs()
  - operators: div.Tensor div.Tensor_mode
    dtypes: floats float64
    elementwise: divide(x)
    promotion: to_float
    when: ["!rounding_mode"]
    samples: divisions
    sample_dtypes: numbers
  - operators: div.Tensor_mode
    dtypes: numbers
    elementwise: divide_with_rounding(x)
    promotion: quotient
    when: [rounding_mode == "floor" || rounding_mode == "trunc", has_valid_divisor]
    samples: "[(*each, mode) for each in whole_divisions(r) for mode in ('floor', 'trunc')]"
  - operators: floor_divide
    dtypes: numbers
    elementwise: floor_divide(x)
    promotion: quotient
    when: [has_valid_divisor]
    samples: whole_divisions
  - operators: remainder.Tensor
    dtypes: numbers
    elementwise: remainder(x)
    promotion: wide
    when: [has_valid_divisor]
    samples: whole_divisions
  - operators: fmod.Tensor
    dtypes: numbers
    elementwise: fmod(x)
    promotion: wide
    when: [has_valid_divisor]
    samples: whole_divisions
  - operators: pow.Tensor_Scalar
    dtypes: floats float64 indices
    elementwise: PowTensorScalar(self, x.number(1), out)
    when: [can_raise]
    samples: "[(r(3, 4), 2), (r(3, 4).T, 3), (r(2, 0), 2)]"
  - operators: pow.Tensor_Tensor pow.Scalar
    dtypes: floats float64
    elementwise: PowTensorTensor(self, exponent, out)
    samples: "[(r.positive(3, 4), -0.5), (r.positive(3, 4), r(4)), (2.0, r(3, 4))]"
  - operators: addcmul
    dtypes: floats
    elementwise: Addcmul(self, tensor1, tensor2, value, out)
    when: [fits_factor]
    samples: fused_products
  - operators: addcdiv
    dtypes: floats
    elementwise: Addcdiv(self, tensor1, tensor2, value, out)
    when: [fits_factor]
    samples: fused_products
  - operators: lerp.Scalar
    dtypes: floats
    elementwise: Lerps(self, end, weight, out)
    when: [has_one_dtype]
    # Half precision rounds the second weight to 1.
    samples: "[*((*each, 0.25) for each in r.pairs()), (r.positive(5) * 1000, r(5), 0.9999)]"
  - operators: lerp.Tensor
    dtypes: floats
    elementwise: Lerp(self, end, weight, out)
    samples: "[(*each, r(5)) for each in r.pairs()]"
  - operators: maximum
    dtypes: usual
    elementwise: Maximum(self, other, out)
    samples: arithmetic
  - operators: minimum
    dtypes: usual
    elementwise: Minimum(self, other, out)
    samples: arithmetic
  - operators: clamp clamp_min clamp_max
    dtypes: numbers
    elementwise: Clamp(self, x.call.number("min"), x.call.number("max"), out)
    when: [has_bound]
    samples: "[(x, *each) for x in (r(3, 4), r.extremes()) for each in ((0, 1), (None, 1), (0,))]"
  - operators: clamp.Tensor clamp_min.Tensor clamp_max.Tensor
    dtypes: numbers
    elementwise: clamp_by_tensors(x)
    when: [has_bound]
    samples: "[*r.pairs(), (r(3, 4), r(4), r(3, 1)), (r(3, 4), None, r(4))]"
  - operators: abs
    dtypes: numbers
    elementwise: Abs(self, out)
    samples: unary
  - operators: neg
    dtypes: numbers -int16 -uint8
    elementwise: Neg(self, out)
    samples: unary
  - operators: sign sgn
    dtypes: numbers
    elementwise: sign(x)
    samples: unary
  - operators: floor
    dtypes: floats float64
    elementwise: Floor(self, out)
    samples: unary
  - operators: ceil
    dtypes: floats float64
    elementwise: Neg(self.neg().floor_(), out)
    samples: unary
  - operators: round
    dtypes: floats float64
    elementwise: Round(self, out)
    samples: "[*unary(r), (torch.arange(-2.5, 3).to(r.dtype),)]"
  - operators: trunc
    dtypes: floats
    elementwise: Trunc(self, out)
    samples: unary
  - operators: floor ceil round trunc
    dtypes: integers
    elementwise: out.copy_(self)
    samples: "[(r(3, 4),)]"
  - operators: nan_to_num.out
    dtypes: floats
    elementwise: nan_to_num(x)
    promotion: keep
    samples: "[*unary(r), (r.extremes(), 1.0, 2.0, -3.0)]"
