title: Reductions and sorting
rows:
  - operators: sum.dim_IntList
    dtypes: usual
    kernel: sum
    when: [can_sum]
    samples: sums
  - operators: mean.dim
    dtypes: usual
    kernel: mean
    when: [can_average]
    samples: sums
    sample_dtypes: floats float64
  - operators: prod prod.dim_int
    dtypes: usual
    kernel: prod
    when: [can_sum]
    samples: "[(r(2, 3),), (r(2, 0),), (r(2, 0), 1), *((x, 1, True) for x in r.layouts())]"
  - operators: cumsum
    dtypes: usual
    kernel: cumsum
    when: [can_scan]
    samples: scans
  - operators: cumprod
    dtypes: usual
    kernel: cumprod
    when: [can_scan]
    samples: scans
  - operators: cummax cummax.out
    dtypes: floats indices
    kernel: cummax
    samples: "[(r.distinct(3, 4, 5), 1), (r.distinct(5, 4).T, -1), (r(), 0), (r(2, 0), 0)]"
  - operators: var.correction std.correction var_mean.correction std_mean.correction
    dtypes: floats
    kernel: variance
    when: [can_take_variance]
    samples: "[(r(3, 4),), (r(3, 4) + 100, [1], 0), *((x, [0, -1], 2, True) for x in r.layouts())]"
  - operators: linalg_vector_norm
    dtypes: floats
    kernel: vector_norm
    when: [can_take_norm]
    samples: "[(r(0),), *((x, p, *rest) for x, *rest in reductions(r) for p in (1, 2, torch.inf))]"
  - operators: amax max
    dtypes: usual
    kernel: amax
    when: [has_data]
    samples: "[*reductions(r), (r.extremes(),)]"
  - operators: amin min
    dtypes: usual
    kernel: amin
    when: [has_data]
    samples: "[*reductions(r), (r.extremes(),)]"
  - operators: aminmax
    dtypes: usual
    kernel: aminmax
    when: [has_data]
    samples: "[(r(),), (r.extremes(),), (r(3, 4),), *((x, 1, True) for x in r.layouts())]"
  - operators: argmax max.dim
    dtypes: numbers
    kernel: argmax
    when: [has_data]
    samples: positions
  - operators: argmin min.dim
    dtypes: numbers
    kernel: argmin
    when: [has_data]
    samples: positions
  - operators: all all.dim all.dims
    dtypes: usual
    kernel: all
    when: [names_dimensions]
    samples: truths
  - operators: any any.dim any.dims
    dtypes: usual
    kernel: any
    when: [names_dimensions]
    samples: truths
  - operators: histc
    dtypes: floats
    kernel: histc
    when: &has_bins
      - bins > 0
      - min.toDouble() <= max.toDouble()
      - std::isfinite(max.toDouble() - min.toDouble())
    samples: "[(r(0), 3, 0, 1), (r.distinct(5, 4).T, 3), (r.distinct(20) + 0.5, 4, 2, 10)]"
  - operators: histc
    dtypes: integers
    kernel: histc
    when: *has_bins
    check: counts_integers
  - operators: bincount
    dtypes: integers
    kernel: bincount
    when:
      - self.dim() == 1 && self.numel() > 0 && minlength >= 0
      - "!weights.defined() || weights.sizes() == self.sizes()"
    samples: "[(r(9).abs(), w, n) for w in (None, r(9).float(), r(9)) for n in (0, 12)]"
  - operators: sort.stable
    dtypes: usual -float64
    kernel: sort
    samples: "[(x, True, -1, down) for x in (*r.shapes(), r.extremes()) for down in (False, True)]"
  - operators: topk
    dtypes: numbers
    kernel: topk
    samples: "[(r.distinct(3, 9), 4), (r.distinct(9, 3).T, 2, 0, False), (r(), 1), (r(3, 4), 0)]"
  - operators: searchsorted.Tensor searchsorted.Scalar
    dtypes: numbers
    kernel: searchsorted
    when: [can_search]
    samples: searches
  - operators: bucketize.Tensor
    dtypes: numbers
    kernel: bucketize
    when: [boundaries.dim() == 1]
    samples: "[(x, r(6).sort()[0], is_set, is_set) for x in r.shapes() for is_set in (False, True)]"
  - operators: isin.Tensor_Tensor
    dtypes: numbers
    kernel: isin
    when: [is_on_device, test_elements.scalar_type() != at::kBool]
    samples: "[(r.distinct(8, 6), r.distinct(n) * 2, False, n == 3) for n in (0, 1, 3, 20)]"
  - operators: _unique2
    dtypes: usual
    kernel: unique
    when: [has_data]
    samples: "[(r.index(4, 3, 5).to(r.dtype), True, *each) for each in TWO_FLAGS]"
  - operators: unique_consecutive
    dtypes: numbers
    kernel: unique_consecutive
    when: [has_data, "!dim"]
    samples: "[(r.index(2, 3, 5).to(r.dtype), *each) for each in TWO_FLAGS]"
