// The `hccl` backend of torch.distributed. It maps c10d's calls to requests and submits them.
#pragma once

#include "distributed/backend/coalesced_work.h"
#include "distributed/backend/group_handle.h"

namespace npu::hccl {

class ProcessGroupHCCL final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Rows = std::vector<int64_t>;

  // Blocks until all members have called it.
  ProcessGroupHCCL(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                   const hccl::Options& options);
  ~ProcessGroupHCCL() override;

  WorkPtr allreduce(Tensors&, const c10d::AllreduceOptions&) override;
  WorkPtr allreduce_coalesced(Tensors&, const c10d::AllreduceCoalescedOptions&) override;
  WorkPtr reduce(Tensors&, const c10d::ReduceOptions&) override;
  WorkPtr broadcast(Tensors&, const c10d::BroadcastOptions&) override;
  WorkPtr allgather(TensorLists&, Tensors&, const c10d::AllgatherOptions&) override;
  WorkPtr _allgather_base(at::Tensor&, at::Tensor&, const c10d::AllgatherOptions&) override;
  WorkPtr allgather_coalesced(TensorLists&, Tensors&, const c10d::AllgatherOptions&) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors&, Tensors&,
                                          const c10d::AllgatherOptions&) override;
  WorkPtr gather(TensorLists&, Tensors&, const c10d::GatherOptions&) override;
  WorkPtr scatter(Tensors&, TensorLists&, const c10d::ScatterOptions&) override;
  WorkPtr reduce_scatter(Tensors&, TensorLists&, const c10d::ReduceScatterOptions&) override;
  WorkPtr _reduce_scatter_base(at::Tensor&, at::Tensor&,
                               const c10d::ReduceScatterOptions&) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors&, Tensors&,
                                          const c10d::ReduceScatterOptions&) override;
  WorkPtr alltoall_base(at::Tensor&, at::Tensor&, Rows&, Rows&,
                        const c10d::AllToAllOptions&) override;
  WorkPtr alltoall(Tensors&, Tensors&, const c10d::AllToAllOptions&) override;
  WorkPtr barrier(const c10d::BarrierOptions&) override;
  WorkPtr send(Tensors&, int peer, int tag) override;
  WorkPtr recv(Tensors&, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors&, int tag) override;

  // Rank i has `rows[i]` rows of the larger tensor.
  WorkPtr all_gather_uneven(at::Tensor& output, at::Tensor& input, const Rows& rows,
                            const c10d::AllgatherOptions&);
  WorkPtr reduce_scatter_uneven(at::Tensor& output, at::Tensor& input, const Rows& rows,
                                const c10d::ReduceScatterOptions&);
  // Each name is "isend" or "irecv".
  WorkPtr batch_isend_irecv(const std::vector<std::string>& names, const Tensors& tensors,
                            const std::vector<int64_t>& peers);

  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;
  // Drops this thread's block, if it has one. None of its calls runs.
  void cancel_coalescing();
  // Inside a coalescing block, keeps the error for its end and returns the block's work. Else null.
  WorkPtr defer_error(std::exception_ptr error);

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                    const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Backend::Options>& options) override;

  const std::string getBackendName() const override { return kBackendName; }
  c10::intrusive_ptr<Backend::Options> getBackendOptions() override { return options_; }
  void setTimeout(std::chrono::milliseconds timeout) override;
  // Every group counts from zero, so there is nothing to agree on.
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return submitter()->collective_count(); }
  void eagerConnectSingleDevice(at::Device device) override {
    handle_->ready()->bind(device.index());
  }
  c10d::ErrorType getError() override;
  void shutdown() override;
  void abort() override { handle_->retire()->abort("abort() was called"); }

  // These bind the group to a device, if it has none yet.
  uintptr_t communicator_handle();
  std::string communicator_name(int64_t rank, bool bind);
  driver::TestResult test_links(driver::MemoryRange workspace);
  void set_communicator_name(const std::string& name);

  const c10::intrusive_ptr<hccl::Options>& options() const { return options_; }
  GroupHandle& group_handle() const { return *handle_; }
  std::shared_ptr<Submitter> submitter() const { return handle_->current(); }

 private:
  struct Batch {
    std::vector<Request> requests;
    std::exception_ptr error;
    c10::intrusive_ptr<CoalescedWork> work = c10::make_intrusive<CoalescedWork>();
  };

  // `build` returns one request, or a vector of them.
  template <typename Build>
  WorkPtr run(const Submitter::SubmitOptions& options, Build build);
  Batch* open_batch();  // This thread's. Needs the mutex.
  // For an operation without tensors.
  DeviceIndex choose_device(const std::vector<int64_t>& given) const;

  const c10::intrusive_ptr<hccl::Options> options_;
  const std::vector<int> global_ranks_;
  const RequestBuilder build_;
  std::shared_ptr<GroupHandle> handle_;

  std::mutex mutex_;                          // Guards the rest.
  std::map<std::thread::id, Batch> batches_;  // Of the threads that are in a coalescing block.
  std::string communicator_name_;
};

}  // namespace npu::hccl
