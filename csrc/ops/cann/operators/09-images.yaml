title: Pooling and resizing
rows:
  - operators: max_pool2d_with_indices
    dtypes: floats
    kernel: max_pool
    when: [is_undilated]
    samples: max_pools
  - operators: max_pool2d_with_indices_backward
    dtypes: floats
    kernel: max_pool_backward
    when: [is_undilated, indices.scalar_type() == at::kLong]
    samples: max_pool_gradients
  - operators: avg_pool2d
    dtypes: floats
    call: >
      AvgPool2d(self, both(kernel_size), both(stride, kernel_size), both(padding), ceil_mode,
                count_include_pad, divisor_override.value_or(0), kKeepDtype, out)
    outputs: [out]
    samples: average_pools
  - operators: avg_pool2d_backward
    dtypes: floats
    call: >
      AvgPool2dBackward(grad_output, self, both(kernel_size), both(stride, kernel_size),
                        both(padding), ceil_mode, count_include_pad, divisor_override.value_or(0),
                        kKeepDtype, out)
    outputs: [out]
    when: [has_one_dtype]
    samples: gradients(r, torch.ops.aten.avg_pool2d, average_pools)
  - operators: _adaptive_avg_pool2d
    dtypes: floats
    call: AdaptiveAvgPool2d(self, output_size, out)
    outputs: {out: "fresh(self, image_sizes(self, output_size))"}
    when:
      - has_data
      - self.dim() == 3 || self.dim() == 4
      - output_size.size() == 2 && output_size[0] > 0 && output_size[1] > 0
    samples: adaptive_pools
  - operators: _adaptive_avg_pool2d_backward
    dtypes: floats
    call: AdaptiveAvgPool2dBackward(grad_output, self, out)
    outputs: {out: fresh(self)}
    when:
      - has_data_of_one_dtype
      - (self.dim() == 3 || self.dim() == 4) && grad_output.dim() == self.dim()
      - grad_output.sizes() == image_sizes(self, grad_output.sizes().slice(self.dim() - 2))
    samples: >-
      [each[:2] for each in gradients(r, torch.ops.aten._adaptive_avg_pool2d, adaptive_pools)]
  # For no scale, the nearest neighbour takes -1 and the others take 0.
  - operators: upsample_nearest2d
    dtypes: floats
    call: UpsampleNearest2dV2(self, output_size, scales_h.value_or(-1), scales_w.value_or(-1), out)
    outputs: [out]
    samples: resizings
  - operators: upsample_nearest2d_backward
    dtypes: floats
    call: >
      UpsampleNearest2dBackward(grad_output, output_size, input_size, scales_h.value_or(-1),
                                scales_w.value_or(-1), out)
    outputs: [out]
    samples: resizing_gradients(r, resizings(r))
  - operators: upsample_bilinear2d
    dtypes: floats
    call: >
      UpsampleBilinear2d(self, output_size, align_corners, scales_h.value_or(0),
                         scales_w.value_or(0), out)
    outputs: [out]
    samples: interpolations
  - operators: upsample_bilinear2d_backward
    dtypes: floats
    kernel: bilinear_backward
    samples: resizing_gradients(r, interpolations(r))
  - operators: upsample_bicubic2d
    dtypes: floats
    call: >
      UpsampleBicubic2d(self, output_size, align_corners, scales_h.value_or(0),
                        scales_w.value_or(0), out)
    outputs: [out]
    samples: interpolations
