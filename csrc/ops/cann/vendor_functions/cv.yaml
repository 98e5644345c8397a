# The functions of libopapi_cv.so. README.md explains a row.

UpsampleNearest2dV2:
  parameters: Tensor self, int64[] output_size, float scales_h, float scales_w, Tensor! out

UpsampleNearest2dBackward:
  parameters: Tensor grad, int64[] output_size, int64[] input_size, double scales_h,
    double scales_w, Tensor! grad_input

UpsampleBilinear2d:
  parameters: Tensor self, int64[] output_size, bool align_corners, double scales_h,
    double scales_w, Tensor! out

UpsampleBilinear2dBackward:
  parameters: Tensor grad, int64[] output_size, int64[] input_size, bool align_corners,
    double scales_h, double scales_w, Tensor! out

UpsampleBicubic2d:
  parameters: Tensor self, int64[] output_size, bool align_corners, double scales_h,
    double scales_w, Tensor! out
