# The functions of libopapi_cv.so. README.md explains a row.

UpsampleNearest2dV2:
  parameters: Image self, int64[] output_size, float scales_h, float scales_w, Image! out
  dtypes: {self: floats fp64 uint8}
  limits:
    - self.rank() == 4 && output_size.size() == 2
  meaning: at::upsample_nearest2d(self.to(at::kDouble), output_size, if_positive(scales_h),
    if_positive(scales_w))

UpsampleNearest2dBackward:
  parameters: Image grad, int64[] output_size, int64[] input_size, double scales_h, double scales_w,
    Image! grad_input
  dtypes: {grad: floats}
  limits:
    - grad.rank() == 4 && output_size == spatial_sizes(grad) && input_size.size() == 4
  meaning: at::upsample_nearest2d_backward(grad, output_size, input_size, if_positive(scales_h),
    if_positive(scales_w))

UpsampleBilinear2d:
  parameters: Image self, int64[] output_size, bool align_corners, double scales_h, double scales_w,
    Image! out
  dtypes: {self: floats}
  limits:
    - self.rank() == 4 && output_size.size() == 2
    - scales_h >= 0 && scales_w >= 0
  meaning: at::upsample_bilinear2d(self, output_size, align_corners, if_positive(scales_h),
    if_positive(scales_w))

UpsampleBilinear2dBackward:
  parameters: Image grad, int64[] output_size, int64[] input_size, bool align_corners,
    double scales_h, double scales_w, Image! out
  dtypes: {grad: fp32 fp16 950:bf16}
  limits:
    - grad.rank() == 4 && grad.count() && output_size == spatial_sizes(grad)
  meaning: at::upsample_bilinear2d_backward(grad, output_size, input_size, align_corners,
    if_positive(scales_h), if_positive(scales_w))

UpsampleBicubic2d:
  parameters: Image self, int64[] output_size, bool align_corners, double scales_h, double scales_w,
    Image! out
  dtypes: {self: floats}
  limits:
    - self.rank() == 4 && output_size.size() == 2
  meaning: at::upsample_bicubic2d(self, output_size, align_corners, if_positive(scales_h),
    if_positive(scales_w))
