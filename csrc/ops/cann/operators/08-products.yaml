title: Products and convolutions
rows:
  - operators: mm
    dtypes: floats
    kernel: mm
    when: [has_one_dtype]
    samples: "[(r(3, 8), r(8, 5)), (r(8, 3).T, r(5, 8).T), (r(3, 0), r(0, 5)), (r(0, 8), r(8, 5))]"
  - operators: bmm
    dtypes: floats
    kernel: bmm
    when: [has_one_dtype]
    samples: "[(x, r(3, 6, 5).mT) for x in r.layouts()]"
  - operators: dot
    dtypes: floats
    kernel: dot
    when: [can_dot]
    samples: "[(r(8), r(16)[::2])]"
  - operators: addmm
    dtypes: floats
    kernel: addmm
    when: [has_one_dtype]
    samples: scaled_products(r, (5,), (3, 8), (8, 5))
  - operators: baddbmm
    dtypes: floats
    kernel: baddbmm
    when: [has_one_dtype]
    samples: scaled_products(r, (3, 5), (2, 3, 4), (2, 4, 5))
  - operators: addmv
    dtypes: floats
    kernel: addmv
    when: [has_one_dtype]
    samples: scaled_products(r, (3,), (3, 4), (4,))
  - operators: convolution _convolution
    dtypes: floats
    kernel: convolution
    when: [can_convolve]
    samples: "[each + more for each in convolutions(r) for more in ((), (False,) * 4)]"
  - operators: convolution_backward
    dtypes: floats
    kernel: convolution_backward
    when: [can_convolve]
    samples: convolution_gradients
