#include "distributed/backend/process_group.h"

#include <numeric>

#include "core/runtime/errors.h"
#include "distributed/backend/operation_step.h"
#include "util/settings.h"

namespace npu::hccl {
namespace {

using at::Tensor;
using driver::Kind;
using WorkPtr = ProcessGroupHCCL::WorkPtr;

constexpr size_t kLongestName = 127;  // HCCL's limit.

template <typename CallOptions>
Submitter::SubmitOptions submit_options(const CallOptions& options) {
  return {options.asyncOp, options.timeout};
}

constexpr Submitter::SubmitOptions kTransfer{.async = true};

// send() and recv() wait for any work that they get, which inside a block cannot be done.
WorkPtr unless_in_block(WorkPtr work) {
  return dynamic_cast<CoalescedWork*>(work.get()) != nullptr ? nullptr : work;
}

template <typename Item>
const Item& only(const std::vector<Item>& items) {
  if (items.size() != 1) {
    raise(dist_error(Code::kParam, "hccl takes one tensor per call, because each rank uses one ",
                     "device, but got ", items.size(), "."));
  }
  return items.front();
}

// Ranks other than the root pass no list.
RequestBuilder::Tensors list_if_any(const ProcessGroupHCCL::TensorLists& lists) {
  return lists.empty() ? RequestBuilder::Tensors() : only(lists);
}

template <typename Build>
std::vector<Request> for_each_of(size_t count, size_t other_count, Build build) {
  if (count != other_count) {
    raise(dist_error(Code::kParam, "The lists of a coalesced call must have one length, but have ",
                     count, " and ", other_count, " items."));
  }
  std::vector<Request> requests;
  for (size_t i = 0; i < count; ++i) requests.push_back(build(i));
  return requests;
}

std::span<Request> as_span(Request& request) {
  return {&request, 1};
}

std::span<Request> as_span(std::vector<Request>& requests) {
  return requests;
}

std::vector<int> global_ranks_of(const Options& options, int rank, int size) {
  std::vector<int> ranks(options.global_ranks_in_group.begin(),
                         options.global_ranks_in_group.end());
  if (rank < 0 || rank >= size || (!ranks.empty() && std::ssize(ranks) != size)) {
    raise(dist_error(Code::kValue, "Rank ", rank, " and the list of global ranks do not fit a ",
                     "group of size ", size, "."));
  }
  if (ranks.empty()) {
    ranks.resize(size);
    std::iota(ranks.begin(), ranks.end(), 0);
  }
  return ranks;
}

std::string configured_name(const Options& options) {
  const auto entry = options.hccl_config.find("group_name");
  const auto* name =
      entry == options.hccl_config.end() ? nullptr : get_if<std::string>(&entry->second);
  if (name == nullptr) return "";
  if (name->size() <= kLongestName) return *name;
  TORCH_WARN("hccl_config['group_name'] is cut to ", kLongestName, " bytes.");
  size_t end = kLongestName;
  while (end > 0 && ((*name)[end] & 0xc0) == 0x80) --end;  // Not inside a UTF-8 character.
  return name->substr(0, end);
}

}  // namespace

ProcessGroupHCCL::ProcessGroupHCCL(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                   const hccl::Options& options)
    : Backend(rank, size),
      options_(c10::make_intrusive<hccl::Options>(options)),
      global_ranks_(global_ranks_of(options, rank, size)),
      build_(rank, size),
      communicator_name_(configured_name(options)) {
  initialize();
  static std::atomic<int> groups_made{0};
  handle_ = GroupHandle::create(store, {options.group_name, global_ranks_, rank, groups_made++},
                                options_);
  init();
}

ProcessGroupHCCL::~ProcessGroupHCCL() {
  try {
    shutdown();
  } catch (const std::exception& interrupt) {
    TORCH_WARN("A process group was dropped with operations unfinished: ", interrupt.what());
  }
}

template <typename Build>
WorkPtr ProcessGroupHCCL::run(const Submitter::SubmitOptions& options, Build build) {
  check_not_forked();
  std::optional<decltype(build())> built;
  try {
    built = build();
  } catch (const c10::Error&) {
    const WorkPtr of_block = defer_error(std::current_exception());
    if (!of_block) throw;
    return options.async ? of_block : nullptr;
  }
  if (const std::lock_guard lock(mutex_); Batch* batch = open_batch()) {
    std::ranges::move(as_span(*built), std::back_inserter(batch->requests));
    return options.async ? batch->work : nullptr;
  }
  return submit_or_capture(handle_, as_span(*built), options);
}

WorkPtr ProcessGroupHCCL::allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) {
  return run(submit_options(options),
             [&] { return build_.all_reduce(only(tensors), options.reduceOp); });
}

WorkPtr ProcessGroupHCCL::allreduce_coalesced(Tensors& tensors,
                                              const c10d::AllreduceCoalescedOptions& options) {
  return run(submit_options(options), [&] {
    return for_each_of(tensors.size(), tensors.size(),
                       [&](size_t i) { return build_.all_reduce(tensors[i], options.reduceOp); });
  });
}

WorkPtr ProcessGroupHCCL::reduce(Tensors& tensors, const c10d::ReduceOptions& options) {
  return run(submit_options(options),
             [&] { return build_.reduce(only(tensors), options.reduceOp, options.rootRank); });
}

WorkPtr ProcessGroupHCCL::broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) {
  return run(submit_options(options),
             [&] { return build_.broadcast(only(tensors), options.rootRank); });
}

WorkPtr ProcessGroupHCCL::allgather(TensorLists& outputs, Tensors& inputs,
                                    const c10d::AllgatherOptions& options) {
  return run(submit_options(options),
             [&] { return build_.all_gather(only(outputs), only(inputs)); });
}

WorkPtr ProcessGroupHCCL::_allgather_base(Tensor& output, Tensor& input,
                                          const c10d::AllgatherOptions& options) {
  return all_gather_uneven(output, input, {}, options);
}

WorkPtr ProcessGroupHCCL::all_gather_uneven(Tensor& output, Tensor& input, const Rows& rows,
                                            const c10d::AllgatherOptions& options) {
  return run(submit_options(options), [&] { return build_.all_gather_flat(output, input, rows); });
}

// outputs[rank][i] gets that rank's inputs[i].
WorkPtr ProcessGroupHCCL::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                              const c10d::AllgatherOptions& options) {
  return run(submit_options(options), [&] {
    const auto odd =
        std::ranges::find_if(outputs, [&](auto& list) { return list.size() != inputs.size(); });
    return for_each_of(inputs.size(), (odd == outputs.end() ? inputs : *odd).size(), [&](size_t i) {
      Tensors from_each;
      for (const Tensors& list : outputs) from_each.push_back(list[i]);
      return build_.all_gather(from_each, inputs[i]);
    });
  });
}

WorkPtr ProcessGroupHCCL::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                          const c10d::AllgatherOptions& options) {
  return run(submit_options(options), [&] {
    return for_each_of(outputs.size(), inputs.size(),
                       [&](size_t i) { return build_.all_gather_flat(outputs[i], inputs[i], {}); });
  });
}

WorkPtr ProcessGroupHCCL::gather(TensorLists& outputs, Tensors& inputs,
                                 const c10d::GatherOptions& options) {
  return run(submit_options(options),
             [&] { return build_.gather(list_if_any(outputs), only(inputs), options.rootRank); });
}

WorkPtr ProcessGroupHCCL::scatter(Tensors& outputs, TensorLists& inputs,
                                  const c10d::ScatterOptions& options) {
  return run(submit_options(options),
             [&] { return build_.scatter(only(outputs), list_if_any(inputs), options.rootRank); });
}

WorkPtr ProcessGroupHCCL::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                         const c10d::ReduceScatterOptions& options) {
  return run(submit_options(options),
             [&] { return build_.reduce_scatter(only(outputs), only(inputs), options.reduceOp); });
}

WorkPtr ProcessGroupHCCL::_reduce_scatter_base(Tensor& output, Tensor& input,
                                               const c10d::ReduceScatterOptions& options) {
  return reduce_scatter_uneven(output, input, {}, options);
}

WorkPtr ProcessGroupHCCL::reduce_scatter_uneven(Tensor& output, Tensor& input, const Rows& rows,
                                                const c10d::ReduceScatterOptions& options) {
  return run(submit_options(options),
             [&] { return build_.reduce_scatter_flat(output, input, rows, options.reduceOp); });
}

WorkPtr ProcessGroupHCCL::reduce_scatter_tensor_coalesced(
    Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options) {
  return run(submit_options(options), [&] {
    return for_each_of(outputs.size(), inputs.size(), [&](size_t i) {
      return build_.reduce_scatter_flat(outputs[i], inputs[i], {}, options.reduceOp);
    });
  });
}

WorkPtr ProcessGroupHCCL::alltoall_base(Tensor& output, Tensor& input, Rows& output_rows,
                                        Rows& input_rows, const c10d::AllToAllOptions& options) {
  return run(submit_options(options),
             [&] { return build_.all_to_all_flat(output, input, output_rows, input_rows); });
}

WorkPtr ProcessGroupHCCL::alltoall(Tensors& outputs, Tensors& inputs,
                                   const c10d::AllToAllOptions& options) {
  return run(submit_options(options), [&] { return build_.all_to_all(outputs, inputs); });
}

WorkPtr ProcessGroupHCCL::barrier(const c10d::BarrierOptions& options) {
  check_not_forked();
  if (const std::lock_guard lock(mutex_); open_batch() != nullptr) {
    raise(dist_error(Code::kParam, "A barrier cannot be part of a coalescing block."));
  }
  return run(submit_options(options), [&] {
    return Request{{.kind = Kind::kBarrier}, choose_device(options.device_ids), {}, {}};
  });
}

WorkPtr ProcessGroupHCCL::send(Tensors& tensors, int peer, int tag) {
  return unless_in_block(
      run(kTransfer, [&] { return build_.transfer(Kind::kSend, only(tensors), peer, tag); }));
}

WorkPtr ProcessGroupHCCL::recv(Tensors& tensors, int peer, int tag) {
  return unless_in_block(
      run(kTransfer, [&] { return build_.transfer(Kind::kRecv, only(tensors), peer, tag); }));
}

WorkPtr ProcessGroupHCCL::recvAnysource(Tensors&, int) {
  return unless_in_block(run(kTransfer, []() -> Request {
    raise(dist_error(Code::kNotSupported, "hccl cannot receive from any source. Pass src=."));
  }));
}

WorkPtr ProcessGroupHCCL::batch_isend_irecv(const std::vector<std::string>& names,
                                            const Tensors& tensors,
                                            const std::vector<int64_t>& peers) {
  return run({.async = true, .is_batch = true}, [&] {
    const size_t other_count = peers.size() != names.size() ? peers.size() : tensors.size();
    return for_each_of(names.size(), other_count, [&](size_t i) {
      if (names[i] != "isend" && names[i] != "irecv") {
        raise(dist_error(Code::kValue, "Expected 'isend' or 'irecv', but got '", names[i], "'."));
      }
      return build_.transfer(names[i] == "isend" ? Kind::kSend : Kind::kRecv, tensors[i], peers[i],
                             0);
    });
  });
}

void ProcessGroupHCCL::startCoalescing() {
  if (const std::lock_guard lock(mutex_); batches_.try_emplace(std::this_thread::get_id()).second)
    return;
  cancel_coalescing();
  raise(dist_error(Code::kParam,
                   "A coalescing block of this group is still open, and blocks cannot ",
                   "be nested. That one has been dropped, and none of its calls has run."));
}

void ProcessGroupHCCL::cancel_coalescing() {
  std::unique_lock lock(mutex_);
  // Freed without the lock, since the last reference to a tensor may want the GIL.
  const auto batch = batches_.extract(std::this_thread::get_id());
  lock.unlock();
}

// After `_group_start()`, an exception would skip `_group_end()` and leave the block open.
WorkPtr ProcessGroupHCCL::defer_error(std::exception_ptr error) {
  const std::lock_guard lock(mutex_);
  Batch* batch = open_batch();
  if (batch == nullptr) return nullptr;
  if (!batch->error) batch->error = std::move(error);
  return batch->work;
}

ProcessGroupHCCL::Batch* ProcessGroupHCCL::open_batch() {
  const auto found = batches_.find(std::this_thread::get_id());
  return found == batches_.end() ? nullptr : &found->second;
}

void ProcessGroupHCCL::shutdown() {
  if (const std::lock_guard lock(mutex_); !std::exchange(batches_, {}).empty()) {
    TORCH_WARN("A coalescing block was never ended, so none of the calls since its start has run.");
  }
  handle_->retire()->shut_down();
}

WorkPtr ProcessGroupHCCL::endCoalescing() {
  std::unique_lock lock(mutex_);
  const auto batch = batches_.extract(std::this_thread::get_id());
  lock.unlock();
  if (!batch) raise(dist_error(Code::kParam, "No coalescing block has been started."));
  if (batch.mapped().error) std::rethrow_exception(batch.mapped().error);
  const WorkPtr work =
      submit_or_capture(handle_, batch.mapped().requests, {.async = true, .is_batch = true});
  batch.mapped().work->stand_for(work);
  return work;
}

c10::intrusive_ptr<c10d::Backend> ProcessGroupHCCL::split(
    const c10::intrusive_ptr<c10d::Store>& store, const std::vector<int>& ranks,
    const c10::intrusive_ptr<Backend::Options>& given) {
  const auto* ours = dynamic_cast<const hccl::Options*>(given.get());
  hccl::Options options = ours != nullptr ? *ours : hccl::Options();
  options.timeout = given->timeout;
  options.group_name = given->group_name;
  // A name that came down from this group would not be unique.
  if (configured_name(options) == configured_name(*options_))
    options.hccl_config.erase("group_name");
  options.global_ranks_in_group.clear();
  for (int rank : ranks) {
    if (rank < 0 || rank >= size_) {
      raise(dist_error(Code::kValue, "Cannot split rank ", rank, " off a group of ", size_, "."));
    }
    options.global_ranks_in_group.push_back(global_ranks_[rank]);
  }
  const auto place = std::ranges::find(ranks, rank_);
  if (place == ranks.end()) return nullptr;
  auto group =
      c10::make_intrusive<ProcessGroupHCCL>(store, place - ranks.begin(), ranks.size(), options);
  if (const auto device = submitter()->device()) group->submitter()->bind(*device);
  return group;
}

void ProcessGroupHCCL::setTimeout(std::chrono::milliseconds timeout) {
  options_->timeout = timeout;
  options_->op_timeout.reset();
  submitter()->set_timeout(timeout);
}

c10d::ErrorType ProcessGroupHCCL::getError() {
  const auto failure = submitter()->failure();
  if (!failure) return c10d::ErrorType::SUCCESS;
  return failure->code() == Code::kTimeout ? c10d::ErrorType::TIMEOUT : c10d::ErrorType::COMM_ERROR;
}

DeviceIndex ProcessGroupHCCL::choose_device(const std::vector<int64_t>& given) const {
  if (!given.empty()) return checked_index(given.front());
  if (const auto bound = submitter()->device()) return *bound;
  if (bound_device_id_) return checked_index(bound_device_id_->index());
  if (has_selected_device() || current_device() != 0) return current_device();
  // The script has not said, so take the device that it has used, or the one it is likely to.
  // Device 0 tells nothing: torch has just put a dummy tensor for the barrier there.
  const int count = inventory().count;
  std::vector<DeviceIndex> used;
  for (DeviceIndex index = 1; index < count; ++index) {
    if (is_open(index)) used.push_back(index);
  }
  if (used.size() == 1) return used.front();
  const auto local_rank = settings::integer("LOCAL_RANK", 0, INT32_MAX);
  return static_cast<DeviceIndex>(local_rank.value_or(global_ranks_[rank_]) % count);
}

uintptr_t ProcessGroupHCCL::communicator_handle() {
  const auto group = handle_->ready();
  group->bind(choose_device({}));
  return group->handle();
}

driver::TestResult ProcessGroupHCCL::test_links(driver::MemoryRange workspace) {
  communicator_handle();  // Connects the members.
  const auto group = submitter();
  const auto communicator = group->communicator();
  if (!communicator) group->raise_ending();
  return communicator->test_links(workspace);
}

std::string ProcessGroupHCCL::communicator_name(int64_t rank, bool bind) {
  if (rank < 0)
    raise(dist_error(Code::kValue, "The rank must not be negative, but is ", rank, "."));
  if (bind) communicator_handle();
  if (!submitter()->device()) return "";
  const std::lock_guard lock(mutex_);
  if (communicator_name_.empty()) communicator_name_ = "hccl_" + options_->group_name;
  return communicator_name_;
}

void ProcessGroupHCCL::set_communicator_name(const std::string& name) {
  if (name.empty() || name.size() > kLongestName) {
    raise(
        dist_error(Code::kValue, "A communicator's name must have 1 to ", kLongestName, " bytes."));
  }
  const std::lock_guard lock(mutex_);
  if (!communicator_name_.empty() && communicator_name_ != name) {
    raise(
        dist_error(Code::kValue, "The communicator is already named '", communicator_name_, "'."));
  }
  communicator_name_ = name;
}

}  // namespace npu::hccl
