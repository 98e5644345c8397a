// Makes the results of a replayed kernel lie at the addresses that the capture recorded.
//
// A CPU kernel allocates its own results. So a replay notes which of the kernel's allocations
// became which result, and the next one answers those with the recorded addresses. A result that
// comes out anywhere else, as in the first replay, is copied.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>

namespace npu::ops {

class ReplayOutputAllocator {
 public:
  // While it lasts, this thread's kernel allocates through the allocator.
  class Scope {
   public:
    explicit Scope(ReplayOutputAllocator& allocator);
    Scope(const Scope&) = delete;
    ~Scope() { active_ = outer_; }

   private:
    ReplayOutputAllocator* const outer_;
  };

  static ReplayOutputAllocator* active() { return active_; }

  // A view of the recorded memory, for each of the kernel's results in turn.
  void expect(at::Tensor view) { targets_.push_back({std::move(view)}); }
  // Scratch memory is `ordinary`, so a replay leaves the device's allocator alone.
  c10::DataPtr allocate(size_t bytes, c10::Allocator& ordinary);
  bool has_lent(const void* data) const;
  // False if the results do not have the recorded sizes and dtypes.
  [[nodiscard]] bool place(std::span<const at::Tensor* const> results);

 private:
  struct Allocation {
    const void* data;
    size_t bytes;
  };

  struct Target {
    at::Tensor view;
    size_t allocation = SIZE_MAX;  // Its place among the kernel's, once that is known.
  };

  void learn(Target& target, const at::Tensor& result) const;

  static inline thread_local ReplayOutputAllocator* active_ = nullptr;

  std::vector<Target> targets_;
  std::vector<Allocation> allocations_;  // Of the latest run.
};

// Whether two tensors are the same elements of memory.
bool is_same_place(const at::Tensor& a, const at::Tensor& b);

}  // namespace npu::ops
