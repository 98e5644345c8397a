title: Indexing
rows:
  - operators: index_select
    dtypes: usual
    kernel: index_select
    when: [can_select]
    samples: "[(x, 1, r.index(4, count)) for x in r.layouts() for count in (6, 0)]"
  - operators: gather
    dtypes: usual
    kernel: gather
    when: [can_select]
    samples: "[(x, -1, r.index(5, 2, 4, 6)) for x in r.layouts()]"
  - operators: scatter.src scatter.value
    dtypes: usual
    kernel: scatter
    when: [can_scatter]
    samples: scatters
  - operators: scatter_add
    dtypes: numbers
    kernel: scatter_add
    when: [can_scatter]
    samples: "[(r(3, 2), 1, r.index(2, 3, 4), r(3, 4))]"
  - operators: scatter_reduce.two
    dtypes: numbers
    kernel: scatter_reduce
    when: [can_scatter, reduce == "sum" || (reduce == "mean" && self.is_floating_point())]
    samples: scatter_reductions
  - operators: index_add
    dtypes: numbers
    kernel: index_add
    when:
      - can_index_rows
      - self.is_floating_point() || !alpha.isFloatingPoint()
      - holds(self.scalar_type(), alpha)
    samples: >-
      [(x, 1, r.index(4, n), r(3, n, 5), k) for x in r.layouts() for n, k in ((6, 1), (2, 3), (0,
      1))]
  - operators: index_copy
    dtypes: usual
    kernel: index_copy
    when: [can_index_rows, index.scalar_type() == at::kLong]
    samples: >-
      [(x, -1, torch.tensor([4, 0, 2][:n]).long(), r(3, 4, n)) for x in r.layouts() for n in (3, 0)]
  - operators: index_fill_.int_Scalar index_fill_.int_Tensor
    dtypes: floats indices bool
    kernel: index_fill
    when: [can_index_rows, index.scalar_type() == at::kLong]
    samples: "[(x, 1, torch.tensor([-1, 0]), value) for x in r.layouts() for value in (1, r())]"
  - operators: index.Tensor
    dtypes: usual
    kernel: index
    when: [can_index]
    samples: lookups
  - operators: _index_put_impl_
    dtypes: usual
    kernel: index_put
    when: [can_index_put]
    samples: stores
    sample_dtypes: numbers
  - operators: masked_scatter_
    dtypes: usual
    kernel: masked_scatter
    when: [can_scatter_by_mask]
    samples: "[*((x, r.mask(4, 5), r(6, 10)) for x in r.layouts()), (r(2, 0), r.mask(0), r(3))]"
  - operators: masked_select
    dtypes: usual
    kernel: masked_select
    when: [has_bool_mask, is_on_device]
    samples: "[*((x, r.mask(*x.shape[1:])) for x in r.shapes()), (r(5), r.mask(3, 5))]"
  - operators: nonzero
    dtypes: usual
    kernel: nonzero
    when: [self.numel() * self.dim() <= INT32_MAX]
    samples: "[*((x * r.mask(*x.shape),) for x in r.shapes()), (r(4) * False,), (r.extremes(),)]"
  - operators: repeat_interleave.Tensor
    dtypes: indices
    kernel: repeat_interleave
    when: [has_data, repeats.dim() == 1, output_size.value_or(0) >= 0]
    samples: "[(torch.tensor([2, 0, 3], dtype=r.dtype), size) for size in (None, 5)]"
  - operators: embedding_dense_backward
    dtypes: floats
    kernel: embedding_backward
    when: [can_embed]
    samples: "[(r(2, 6, 8), r.index(5, 2, 6), 7, *rest) for rest in ((-1, False), (2, True))]"
