// Element-wise reduction of several buffers. Sources are combined in the order given, and half
// precision in fp32, so every instruction set gives the same bits.
#pragma once

#include <cstddef>

#include "driver/api/operation.h"

namespace npu::host {

struct ReduceJob {
  driver::Arithmetic arithmetic;
  driver::Reduction reduction;
  const void* const* sources;
  int source_count;
  void* destination;  // May be one of the sources, unless it is the wider.
  size_t count;
  const double* scales = nullptr;  // One factor per source, if any.
  int divisor = 1;
  // Partial results stay in the type of the accumulator.
  bool wide_sources = false;
  bool wide_destination = false;
};

bool can_reduce(driver::Arithmetic arithmetic, driver::Reduction reduction);
// Bytes of one element of a partial result.
size_t wide_size(const driver::DType& dtype);

// Uses the best instruction set that the processor has and ATEN_CPU_CAPABILITY allows.
void reduce(const ReduceJob& job);

// reduce_kernel.cpp, once per instruction set.
void reduce_default(const ReduceJob& job);
void reduce_avx2(const ReduceJob& job);
void reduce_avx512(const ReduceJob& job);

struct ReduceKernel {
  const char* name;
  void (*run)(const ReduceJob&);
};
// What this processor can run, the portable one first and the best last.
std::vector<ReduceKernel> reduce_kernels();

}  // namespace npu::host
