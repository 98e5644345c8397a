title: Filling and moving
rows:
  - operators: zero_
    dtypes: any -complex128
    kernel: zero
    samples: unary
  - operators: fill_.Scalar fill_.Tensor
    dtypes: any -complex128
    kernel: fill
    samples: "[(x, value) for x in r.shapes() for value in (1, r())]"
  - operators: _local_scalar_dense
    dtypes: any
    kernel: read_number
    when: [has_data]
    samples: "[(r(),), (r(5)[3:4],)]"
  - operators: arange.start_out
    dtypes: floats float64 indices
    kernel: arange
    when: ["call.target().is_floating_point() || step.toDouble() == std::trunc(step.toDouble())"]
    samples: "[(0, 7, 1), (5, -4, -2), (0.5, 2, 0.25), (3, 3, 1)]"
    sample_dtypes: float32
  - operators: linspace.out
    dtypes: floats
    call: Linspace(start, end, steps, out)
    outputs: {out: "fresh(call.target(), {steps})"}
    when:
      - steps >= 0
      - call.target().dtype() != at::kHalf || std::abs(start.toDouble()) <= 65504
      - call.target().dtype() != at::kHalf || std::abs(end.toDouble()) <= 65504
    samples: "[(0, 1, 5), (2.5, -1, 4), (3, 4, 1), (0, 1, 0)]"
    sample_dtypes: float32
  - operators: eye.m_out
    dtypes: usual -float64
    call: Eye(n, m, out)
    outputs: {out: "fresh(call.target(), {n, m})"}
    when: [n >= 0 && m >= 0]
    samples: "[(3, 5), (4, 2), (0, 2)]"
    sample_dtypes: float32
  - operators: eye.out
    dtypes: usual -float64
    call: Eye(n, n, out)
    outputs: {out: "fresh(call.target(), {n, n})"}
    when: [n >= 0]
    samples: "[(3,)]"
    sample_dtypes: float32
  - operators: cat
    dtypes: usual
    kernel: cat
    when: [is_on_device]
    samples: "[(r.layouts(), -2), ([r(2, 3), r(0), r.index(5, 1, 3)], 0)]"
  - operators: _chunk_cat _chunk_cat.out
    dtypes: floats
    kernel: chunk_cat
    when: [can_chunk_cat]
    samples: "[([r(4, 3), r(5), r(1, 2, 2)], 0, 2), ([r(3, 7).T], 0, 3)]"
  - operators: split_with_sizes_copy.out
    dtypes: usual
    kernel: split
    when: [can_split]
    samples: "[(r(2, 9), [4, 0, 5], 1), (r(40, 2), [1] * 40)]"
  - operators: flip
    dtypes: usual
    kernel: flip
    samples: "[*((x, [0, -1]) for x in r.layouts()), (r(), [0]), (r(3), []), (r(2, 0), [0])]"
  - operators: roll
    dtypes: usual -float64 -int16
    kernel: roll
    when:
      - has_data
      - shifts.size() == std::max<size_t>(dims.size(), 1)
      - dims.empty() || self.dim() > 0
    samples: "[(r(3, 4), [5]), *((x, [1, -7, 2], [0, -1, 0]) for x in r.layouts())]"
  - operators: tril
    dtypes: usual
    call: Tril(self, diagonal, out)
    outputs: [out]
    samples: triangles
  - operators: triu
    dtypes: usual
    call: Triu(self, diagonal, out)
    outputs: [out]
    samples: triangles
  - operators: reflection_pad2d
    dtypes: numbers
    call: ReflectionPad2d(self, padding, out)
    outputs: {out: "fresh(self, padded_sizes(self, padding))"}
    when: [has_data, can_reflect]
    samples: "[(r(2, 3, 4, 5), [1, 4, 0, 2]), (r(3, 5, 4).mT, [2, 2, 3, 1])]"
