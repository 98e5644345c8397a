#include "distributed/backend/request.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>

#include "core/runtime/errors.h"
#include "distributed/backend/dtypes.h"
#include "ops/common/known_values.h"

namespace npu::hccl {
namespace {

using at::Tensor;
using c10d::ReduceOp;
using driver::Kind;
using driver::Reduction;
using driver::Span;

template <typename... Parts>
[[noreturn]] void refuse(Kind kind, Code code, const Parts&... parts) {
  raise(dist_error(code, "hccl ", name_of(kind), ": ", parts...));
}

void check_tensor(Kind kind, const Tensor& tensor, const Tensor& first) {
  if (tensor.layout() != at::kStrided || tensor.is_nested()) {
    refuse(kind, Code::kType, "Tensors must be dense. Call .to_dense() first.");
  }
  if (!tensor.is_privateuseone()) {
    refuse(kind, Code::kType, "Tensors must be on the NPU, but one is on ", tensor.device(),
           ". Move it with .npu().");
  }
  if (tensor.device() != first.device()) {
    refuse(kind, Code::kParam, "Tensors must be on one device, but are on ", first.device(),
           " and ", tensor.device(), ". Each rank uses one device.");
  }
  if (tensor.dtype() != first.dtype()) {
    refuse(kind, Code::kType, "Tensors must have one dtype, but have ",
           dtype_of(first.scalar_type()).name, " and ", dtype_of(tensor.scalar_type()).name, ".");
  }
  if (tensor.is_conj() || tensor.is_neg()) {
    refuse(kind, Code::kType, "Tensors must hold their values, but one is a lazy view. ",
           "Call .resolve_conj().resolve_neg() first.");
  }
  const size_t end = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                      tensor.itemsize(), tensor.storage_offset());
  if (tensor.numel() > 0 && (end > tensor.storage().nbytes() || !tensor.storage().data())) {
    refuse(kind, Code::kPointer, "A tensor's storage has been freed or shrunk.");
  }
  ops::forget_values(tensor);  // It may be written to.
}

// What the driver is given for a tensor of the request.
const Tensor& buffer_of(const Request& request, const Tensor& tensor) {
  for (const auto* staged : {&request.staged_inputs, &request.staged_outputs}) {
    for (const Staging& each : *staged) {
      if (each.tensor.is_same(tensor)) return each.buffer;
    }
  }
  return tensor;
}

Span whole(const Request& request, const Tensor& tensor) {
  // Mutable, because a lazy clone must have its own memory before anything can write to it.
  return {buffer_of(request, tensor).mutable_data_ptr(), static_cast<uint64_t>(tensor.numel())};
}

Staging with_new_buffer(const Tensor& tensor) {
  tensor.mutable_data_ptr();  // As above.
  return {tensor, at::empty(tensor.sizes(), tensor.options())};
}

// A tensor that is both input and output has one buffer.
void stage_strided(Request& request) {
  for (const Tensor& input : request.inputs) {
    if (!input.is_contiguous()) request.staged_inputs.push_back(with_new_buffer(input));
  }
  for (const Tensor& output : request.outputs) {
    if (output.is_contiguous()) continue;
    const Tensor buffer = buffer_of(request, output);
    request.staged_outputs.push_back(buffer.is_same(output) ? with_new_buffer(output)
                                                            : Staging{output, buffer});
  }
}

double factor_of(Kind kind, const ReduceOp& op) {
  const auto* factor = static_cast<const c10d::PreMulSumSupplement*>(op.supplement_.get());
  if (factor == nullptr) refuse(kind, Code::kParam, "PREMUL_SUM needs a factor.");
  return factor->tensor_factor.defined() ? factor->tensor_factor.item<double>()
                                         : factor->double_factor;
}

Request reducing(Request request, const ReduceOp& op) {
  driver::Operation& operation = request.operation;
  switch (op.op_) {
    case ReduceOp::SUM:
      operation.reduction = Reduction::kSum;
      break;
    case ReduceOp::PRODUCT:
      operation.reduction = Reduction::kProduct;
      break;
    case ReduceOp::MIN:
      operation.reduction = Reduction::kMin;
      break;
    case ReduceOp::MAX:
      operation.reduction = Reduction::kMax;
      break;
    case ReduceOp::AVG:
      operation.reduction = Reduction::kAverage;
      break;
    case ReduceOp::PREMUL_SUM:
      operation.reduction = Reduction::kScaledSum;
      operation.scale = factor_of(operation.kind, op);
      break;
    default:
      refuse(operation.kind, Code::kNotSupported, "BAND, BOR and BXOR are not supported. ",
             "Use SUM, PRODUCT, MIN, MAX, AVG or PREMUL_SUM.");
  }
  return request;
}

void check_equal_counts(Kind kind, const std::vector<Span>& spans, const Tensor& single) {
  for (const Span& span : spans) {
    if (span.count == static_cast<uint64_t>(single.numel())) continue;
    refuse(kind, Code::kParam, "Every tensor must have ", single.numel(),
           " elements, but one in the list has ", span.count, ".");
  }
}

// Peers read the inputs while this rank writes its outputs, so they may not overlap, except for
// this rank's own piece staying where it is.
bool overlaps_unsafely(const driver::Operation& operation, int rank) {
  const auto end = [&](const Span& span) {
    return static_cast<const std::byte*>(span.data) + span.count * operation.dtype.size;
  };
  for (const Span& input : operation.inputs) {
    for (const Span& output : operation.outputs) {
      const bool stays = input.data == output.data && &input == &span_for(operation.inputs, rank) &&
                         &output == &span_for(operation.outputs, rank);
      const bool has_data = input.count > 0 && output.count > 0;
      if (!stays && has_data && input.data < end(output) && output.data < end(input)) return true;
    }
  }
  return false;
}

bool shares_storage(const Request& request) {
  return std::ranges::any_of(request.inputs, [&](const Tensor& input) {
    return std::ranges::any_of(request.outputs,
                               [&](const Tensor& output) { return input.is_alias_of(output); });
  });
}

// There is one input span per tensor, or else one tensor that is cut into all the spans.
void stage_all_inputs(Request& request) {
  std::vector<Staging>& staged = request.staged_inputs;
  staged.clear();
  std::ranges::transform(request.inputs, std::back_inserter(staged), with_new_buffer);
  std::byte* next = nullptr;
  for (size_t i = 0; i < request.operation.inputs.size(); ++i) {
    if (i < staged.size()) next = static_cast<std::byte*>(staged[i].buffer.mutable_data_ptr());
    Span& span = request.operation.inputs[i];
    span.data = std::exchange(next, next + span.count * request.operation.dtype.size);
  }
}

}  // namespace

Request RequestBuilder::start(Kind kind, Tensors inputs, Tensors outputs) const {
  if (inputs.empty() && outputs.empty()) refuse(kind, Code::kParam, "No tensors were given.");
  const Tensor& first = inputs.empty() ? outputs.front() : inputs.front();
  for (Tensors tensors : {inputs, outputs}) {
    for (const Tensor& tensor : tensors) check_tensor(kind, tensor, first);
  }
  Request request{{.kind = kind, .dtype = dtype_of(first.scalar_type())},
                  first.device().index(),
                  inputs.vec(),
                  outputs.vec()};
  stage_strided(request);
  return request;
}

RequestBuilder::Spans RequestBuilder::one_per_rank(const Request& request, Tensors tensors) const {
  if (std::ssize(tensors) != size_) {
    refuse(request.operation.kind, Code::kParam, "The list must hold one tensor for each of the ",
           size_, " ranks, but holds ", tensors.size(), ".");
  }
  Spans spans(size_);
  std::ranges::transform(tensors, spans.begin(),
                         [&](const Tensor& each) { return whole(request, each); });
  return spans;
}

RequestBuilder::Spans RequestBuilder::cut(const Request& request, const Tensor& tensor,
                                          Rows rows) const {
  const Kind kind = request.operation.kind;
  const int64_t height = tensor.dim() == 0 ? 1 : tensor.size(0);
  if (rows.empty()) {
    // Gathered pieces may also be stacked or laid flat; all-to-all always cuts dimension 0.
    if ((kind == Kind::kAllToAll ? height : tensor.numel()) % size_ != 0) {
      refuse(kind, Code::kParam, "A tensor of size ", tensor.sizes(), " cannot be split equally ",
             "among ", size_, " ranks.");
    }
  } else if (std::ssize(rows) != size_) {
    refuse(kind, Code::kParam, "There must be one split size for each of the ", size_,
           " ranks, but got ", rows, ".");
  } else if (std::ranges::min(rows) < 0 || std::ranges::max(rows) > height ||
             c10::sum_integers(rows) != height) {
    refuse(kind, Code::kParam, "Split sizes must not be negative and must add up to ", height,
           ", the size of dimension 0, but got ", rows, ".");
  }
  const int64_t row_count = height == 0 ? 0 : tensor.numel() / height;
  auto* next = static_cast<std::byte*>(whole(request, tensor).data);
  Spans spans(size_);
  for (int rank = 0; rank < size_; ++rank) {
    const uint64_t count = rows.empty() ? tensor.numel() / size_ : rows[rank] * row_count;
    spans[rank] = {std::exchange(next, next + count * tensor.element_size()), count};
  }
  return spans;
}

int RequestBuilder::checked_rank(Kind kind, const char* role, int64_t rank) const {
  if (rank < 0 || rank >= size_) {
    refuse(kind, Code::kValue, "The ", role, " must be a rank of the group, from 0 to ", size_ - 1,
           ", but is ", rank, ".");
  }
  return static_cast<int>(rank);
}

Request RequestBuilder::finish(Request& request, Spans inputs, Spans outputs) const {
  if (!inputs.empty() && !outputs.empty()) {
    const uint64_t given = span_for(inputs, rank_).count, room = span_for(outputs, rank_).count;
    if (given != room) {
      refuse(request.operation.kind, Code::kParam,
             "The sizes of input and output do not fit: this ", "rank's own part has ", given,
             " elements in the input and ", room, " in the output, ", "in a group of ", size_, ".");
    }
  }
  if (outputs.empty()) request.staged_outputs.clear();
  for (const auto& [output, buffer] : request.staged_outputs) {
    if (at::has_internal_overlap(output) != at::MemOverlap::Yes) continue;
    refuse(request.operation.kind, Code::kType, "An output must not be expanded, but one has size ",
           output.sizes(), " and strides ", output.strides(), ". Call .contiguous() first.");
  }
  request.operation.inputs = std::move(inputs);
  request.operation.outputs = std::move(outputs);
  if (shares_storage(request) && overlaps_unsafely(request.operation, rank_))
    stage_all_inputs(request);
  return std::move(request);
}

Request RequestBuilder::all_reduce(const Tensor& tensor, const ReduceOp& op) const {
  Request request = reducing(start(Kind::kAllReduce, tensor, tensor), op);
  return finish(request, {whole(request, tensor)}, {whole(request, tensor)});
}

Request RequestBuilder::reduce(const Tensor& tensor, const ReduceOp& op, int64_t root) const {
  Request request = reducing(start(Kind::kReduce, tensor, tensor), op);
  request.operation.peer = checked_rank(Kind::kReduce, "root", root);
  return finish(request, {whole(request, tensor)}, Spans(root == rank_, whole(request, tensor)));
}

Request RequestBuilder::broadcast(const Tensor& tensor, int64_t root) const {
  Request request = start(Kind::kBroadcast, {}, tensor);
  request.operation.peer = checked_rank(Kind::kBroadcast, "root", root);
  if (root == rank_) request.staged_inputs.swap(request.staged_outputs);
  return finish(request, Spans(root == rank_, whole(request, tensor)), {whole(request, tensor)});
}

Request RequestBuilder::transfer(Kind kind, const Tensor& tensor, int64_t peer, int tag) const {
  const bool sends = kind == Kind::kSend;
  Request request = sends ? start(kind, tensor, {}) : start(kind, {}, tensor);
  request.operation.peer = checked_rank(kind, "peer", peer);
  request.operation.tag = tag;
  return finish(request, Spans(sends, whole(request, tensor)),
                Spans(!sends, whole(request, tensor)));
}

Request RequestBuilder::all_gather(Tensors outputs, const Tensor& input) const {
  Request request = start(Kind::kAllGather, input, outputs);
  Spans spans = one_per_rank(request, outputs);
  return finish(request, {whole(request, input)}, std::move(spans));
}

Request RequestBuilder::gather(Tensors outputs, const Tensor& input, int64_t root) const {
  Request request = start(Kind::kGather, input, root == rank_ ? outputs : Tensors());
  request.operation.peer = checked_rank(Kind::kGather, "root", root);
  Spans spans = root == rank_ ? one_per_rank(request, outputs) : Spans();
  check_equal_counts(Kind::kGather, spans, input);
  return finish(request, {whole(request, input)}, std::move(spans));
}

Request RequestBuilder::scatter(const Tensor& output, Tensors inputs, int64_t root) const {
  Request request = start(Kind::kScatter, root == rank_ ? inputs : Tensors(), output);
  request.operation.peer = checked_rank(Kind::kScatter, "root", root);
  Spans spans = root == rank_ ? one_per_rank(request, inputs) : Spans();
  check_equal_counts(Kind::kScatter, spans, output);
  return finish(request, std::move(spans), {whole(request, output)});
}

Request RequestBuilder::reduce_scatter(const Tensor& output, Tensors inputs,
                                       const ReduceOp& op) const {
  Request request = reducing(start(Kind::kReduceScatter, inputs, output), op);
  Spans spans = one_per_rank(request, inputs);
  return finish(request, std::move(spans), {whole(request, output)});
}

Request RequestBuilder::all_to_all(Tensors outputs, Tensors inputs) const {
  Request request = start(Kind::kAllToAll, inputs, outputs);
  Spans from = one_per_rank(request, inputs), to = one_per_rank(request, outputs);
  return finish(request, std::move(from), std::move(to));
}

Request RequestBuilder::all_gather_flat(const Tensor& output, const Tensor& input,
                                        Rows rows) const {
  Request request = start(Kind::kAllGather, input, output);
  Spans spans = cut(request, output, rows);
  return finish(request, {whole(request, input)}, std::move(spans));
}

Request RequestBuilder::reduce_scatter_flat(const Tensor& output, const Tensor& input, Rows rows,
                                            const ReduceOp& op) const {
  Request request = reducing(start(Kind::kReduceScatter, input, output), op);
  Spans spans = cut(request, input, rows);
  return finish(request, std::move(spans), {whole(request, output)});
}

Request RequestBuilder::all_to_all_flat(const Tensor& output, const Tensor& input, Rows output_rows,
                                        Rows input_rows) const {
  Request request = start(Kind::kAllToAll, input, output);
  request.operation.is_declared_even = input_rows.empty() && output_rows.empty();
  Spans from = cut(request, input, input_rows), to = cut(request, output, output_rows);
  return finish(request, std::move(from), std::move(to));
}

}  // namespace npu::hccl
