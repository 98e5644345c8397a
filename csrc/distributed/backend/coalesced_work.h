// What an asynchronous collective returns inside a coalescing block, before there is a Work.
// PyTorch's C++ callers, the functional collectives among them, cannot do without one.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "core/runtime/errors.h"

namespace npu::hccl {

class CoalescedWork final : public c10d::Work {
 public:
  void stand_for(c10::intrusive_ptr<c10d::Work> launched) {
    const std::lock_guard lock(mutex_);
    launched_ = std::move(launched);
  }

  bool wait(std::chrono::milliseconds timeout) override { return launched()->wait(timeout); }
  void synchronize() override { launched()->synchronize(); }
  void blockCurrentStream() override { launched()->blockCurrentStream(); }
  bool isCompleted() override { return launched()->isCompleted(); }
  bool isSuccess() const override { return launched()->isSuccess(); }
  std::exception_ptr exception() const override { return launched()->exception(); }

 private:
  c10::intrusive_ptr<c10d::Work> launched() const {
    if (const std::lock_guard lock(mutex_); launched_) return launched_;
    raise(dist_error(Code::kParam, "The operation has not run, because its coalescing block has ",
                     "not ended, or has failed. Use its result after the block."));
  }

  c10::intrusive_ptr<c10d::Work> launched_;  // The base's mutex guards it.
};

}  // namespace npu::hccl
