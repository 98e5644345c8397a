#include "driver/host/collectives/reduce.h"

#include "util/settings.h"

namespace npu::host {

using driver::Arithmetic;
using driver::Reduction;

bool can_reduce(Arithmetic arithmetic, Reduction reduction) {
  const bool complex =
      arithmetic == Arithmetic::kComplex64 || arithmetic == Arithmetic::kComplex128;
  const bool fractional = arithmetic >= Arithmetic::kFloat16;
  if (arithmetic == Arithmetic::kOpaque) return false;
  if (reduction == Reduction::kMin || reduction == Reduction::kMax) return !complex;
  if (reduction == Reduction::kAverage || reduction == Reduction::kScaledSum) return fractional;
  return reduction != Reduction::kNone;
}

size_t wide_size(const driver::DType& dtype) {
  const bool half =
      dtype.arithmetic == Arithmetic::kFloat16 || dtype.arithmetic == Arithmetic::kBFloat16;
  return half ? sizeof(float) : dtype.size;
}

std::vector<ReduceKernel> reduce_kernels() {
  std::vector<ReduceKernel> kernels{{"default", reduce_default}};
#if defined(__x86_64__)
  // Every processor with AVX2 has F16C, and every one with these two has AVX-512 F and DQ.
  if (__builtin_cpu_supports("avx2")) kernels.push_back({"avx2", reduce_avx2});
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    kernels.push_back({"avx512", reduce_avx512});
  }
#endif
  return kernels;
}

void reduce(const ReduceJob& job) {
  static const auto run = [] {
    const auto kernels = reduce_kernels();
    // PyTorch's variable, and PyTorch warns about a value that it does not know.
    const std::string wanted =
        settings::lowered(settings::text("ATEN_CPU_CAPABILITY").value_or(""));
    for (const ReduceKernel& kernel : kernels) {
      if (kernel.name == wanted) return kernel.run;
    }
    return kernels.back().run;
  }();
  run(job);
}

}  // namespace npu::host
