title: Functions of one number
rows:
  - operators: reciprocal
    dtypes: floats float64
    elementwise: Reciprocal(self, out)
    promotion: to_float
    samples: positives
    sample_dtypes: floats float64 int64
  - operators: sqrt
    dtypes: floats float64
    elementwise: Sqrt(self, out)
    promotion: to_float
    samples: positives
    sample_dtypes: floats float64 int64
  - operators: rsqrt
    dtypes: floats float64
    elementwise: Rsqrt(self, out)
    promotion: to_float
    samples: positives
    sample_dtypes: floats float64 int64
  - operators: exp
    dtypes: floats float64
    elementwise: Exp(self, out)
    promotion: to_float
    samples: unary
  - operators: expm1
    dtypes: floats
    elementwise: Expm1(self, out)
    promotion: to_float
    samples: unary
  - operators: log
    dtypes: floats float64
    elementwise: Log(self, out)
    promotion: to_float
    samples: positives
    sample_dtypes: floats float64 int64
  - operators: log2
    dtypes: floats float64
    elementwise: Log2(self, out)
    promotion: to_float
    samples: positives
    sample_dtypes: floats float64 int64
  - operators: log1p
    dtypes: floats float64
    elementwise: Log1p(self, out)
    promotion: to_float
    samples: positives
    sample_dtypes: floats float64 int64
  - operators: sin
    dtypes: floats float64
    elementwise: Sin(self, out)
    promotion: to_float
    samples: angles
  - operators: cos
    dtypes: floats float64
    elementwise: Cos(self, out)
    promotion: to_float
    samples: angles
  - operators: erf
    dtypes: floats float64
    elementwise: Erf(self, out)
    promotion: to_float
    samples: unary
  - operators: polar.out
    dtypes: float32 complex64
    call: Polar(abs, angle, out)
    outputs: {out: "fresh(abs, abs.sizes(), at::kComplexFloat)"}
    when: [has_one_dtype, has_one_size, is_on_device, abs.is_floating_point()]
    sample_dtypes: float32
    samples: "[(r.positive(*x.shape), x) for x in r.shapes()]"
