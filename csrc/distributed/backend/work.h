// What an asynchronous call returns.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "core/memory/allocator.h"
#include "distributed/progress/inflight_ops.h"

namespace npu::hccl {

class Submitter;

class Work final : public c10d::Work {
 public:
  // Everything that was launched as one unit.
  struct Unit {
    std::vector<std::shared_ptr<OpRecord>> records;
    std::vector<Event> ends;  // One for each stream that it runs on.
    std::vector<at::Tensor> outputs;
    std::vector<Allocator::Claim> claims;  // To be settled by wait().
    std::vector<at::Tensor> held;          // To be let go by wait().
    bool has_epilogue = false;             // Kernels or copies follow an operation.
  };

  Work(std::shared_ptr<Submitter> group, Unit unit);

  // Orders the current stream after the operation. The caller blocks only for a barrier, with a
  // timeout, or under TORCH_HCCL_BLOCKING_WAIT.
  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override;
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  // Complete from the start: waiting for it orders the waiter's stream, as wait() does.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

  bool isCompleted() override;
  bool isSuccess() const override { return exception() == nullptr; }
  std::exception_ptr exception() const override;
  void abort() override;

  std::vector<at::Tensor> result() override { return unit_.outputs; }
  int sourceRank() const override;
  uint64_t getSequencenumber() const override;
  // In milliseconds, without the time spent queued.
  float getDuration() const override;

 private:
  void order_after(c10::Stream stream);
  void block_caller(std::chrono::milliseconds timeout);
  bool has_failed() const;
  void raise_if_failed() const;

  const std::shared_ptr<Submitter> group_;
  Unit unit_;  // The base's mutex guards `claims`, `held` and the future.
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace npu::hccl
