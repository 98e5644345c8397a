// Turns the arguments of torch.distributed into checked operations. Nothing is enqueued here.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "distributed/progress/call_site.h"
#include "driver/api/operation.h"

namespace npu::hccl {

// What a driver is asked for in place of an operation that it cannot take as it is.
struct Route {
  at::ScalarType seen_as;  // The same bytes, as the type that is computed with.
  at::ScalarType sent_as;
  driver::Reduction reduction;
};

// The driver works on `buffer` in place of a tensor that is not contiguous, or of an input that
// overlaps an output. A buffer is in row-major order, so ranks need not agree on a layout.
struct Staging {
  at::Tensor tensor;
  at::Tensor buffer;
};

struct Request {
  driver::Operation operation;
  c10::DeviceIndex device;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  std::vector<Staging> staged_inputs{};   // To be copied before the operation.
  std::vector<Staging> staged_outputs{};  // To be copied after it.
  CallSite site{};
  std::optional<Route> emulation{};  // From choose_route().

  bool is_staged() const { return !staged_inputs.empty() || !staged_outputs.empty(); }

  // Every tensor whose memory the operation uses.
  template <typename Visit>
  void for_each_tensor(Visit visit) {
    for (auto* tensors : {&inputs, &outputs}) std::ranges::for_each(*tensors, visit);
    for (auto* staged : {&staged_inputs, &staged_outputs}) {
      for (Staging& each : *staged) visit(each.tensor), visit(each.buffer);
    }
  }
};

class RequestBuilder {
 public:
  using Tensors = c10::ArrayRef<at::Tensor>;
  using Rows = c10::IntArrayRef;

  RequestBuilder(int rank, int size) : rank_(rank), size_(size) {}

  Request all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const;
  Request reduce(const at::Tensor& tensor, const c10d::ReduceOp& op, int64_t root) const;
  Request broadcast(const at::Tensor& tensor, int64_t root) const;
  Request transfer(driver::Kind kind, const at::Tensor& tensor, int64_t peer, int tag) const;

  // With one tensor per rank. Away from the root, the list is ignored.
  Request all_gather(Tensors outputs, const at::Tensor& input) const;
  Request gather(Tensors outputs, const at::Tensor& input, int64_t root) const;
  Request scatter(const at::Tensor& output, Tensors inputs, int64_t root) const;
  Request reduce_scatter(const at::Tensor& output, Tensors inputs, const c10d::ReduceOp& op) const;
  Request all_to_all(Tensors outputs, Tensors inputs) const;

  // With one tensor cut up among the ranks: into the given numbers of rows, or equally.
  Request all_gather_flat(const at::Tensor& output, const at::Tensor& input, Rows rows) const;
  Request reduce_scatter_flat(const at::Tensor& output, const at::Tensor& input, Rows rows,
                              const c10d::ReduceOp& op) const;
  Request all_to_all_flat(const at::Tensor& output, const at::Tensor& input, Rows output_rows,
                          Rows input_rows) const;

 private:
  using Spans = std::vector<driver::Span>;

  Request start(driver::Kind kind, Tensors inputs, Tensors outputs) const;
  Spans one_per_rank(const Request& request, Tensors tensors) const;
  Spans cut(const Request& request, const at::Tensor& tensor, Rows rows) const;
  int checked_rank(driver::Kind kind, const char* role, int64_t rank) const;
  // Moves from `request`, which the other arguments may still read.
  Request finish(Request& request, Spans inputs, Spans outputs) const;

  const int rank_;
  const int size_;
};

}  // namespace npu::hccl
