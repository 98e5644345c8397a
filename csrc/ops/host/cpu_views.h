// Shows device tensors to a CPU kernel, and takes its results back, without copying either.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include "ops/host/launch.h"

namespace npu::ops {

// Kernels look for overlap and identity, so views share storages and objects as the originals do.
class CpuViews {
 public:
  explicit CpuViews(const Launch& launch) : stream_(launch.stream()) {}
  // Outside a launch, only view() may be called.
  explicit CpuViews(c10::Stream stream) : stream_(stream) {}

  // Call prepare_for_writing() on all that will be written before the first view is taken.
  at::Tensor view(const at::Tensor& original, bool is_written);
  // Gives the written originals the sizes and the memory that the kernel gave their views.
  void write_back();
  // The device tensor for a kernel's result. Call after write_back().
  at::Tensor adopt(at::Tensor result);

 private:
  // Pairs of a device object and its CPU alias, found by either's address.
  template <typename Pair>
  class PairIndex {
   public:
    Pair* find(const void* address);
    Pair& add(Pair pair);
    c10::SmallVector<Pair, 8> pairs;

   private:
    static constexpr size_t kMostScanned = 16;  // Only foreach operators have more.
    std::optional<ska::flat_hash_map<const void*, size_t>> index_;
  };

  struct TensorPair {
    c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> device, cpu;
    bool is_written;
  };
  struct StoragePair {
    c10::intrusive_ptr<c10::StorageImpl> device, cpu;
  };

  c10::Storage view(const c10::Storage& original);
  c10::Storage adopt(const c10::Storage& result);
  c10::DataPtr take_memory(c10::StorageImpl& cpu, bool is_shared);

  const c10::Stream stream_;
  PairIndex<TensorPair> tensors_;
  PairIndex<StoragePair> storages_;
};

}  // namespace npu::ops
