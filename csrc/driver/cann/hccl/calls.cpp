#include "driver/cann/hccl/calls.h"

#include <algorithm>
#include <bit>

#include "driver/cann/abi/hccl.h"

namespace npu::cann {
namespace {

using driver::Arithmetic;
using driver::Kind;
using driver::Reduction;
using driver::Span;

std::optional<HcclType> type_of(Arithmetic arithmetic) {
  switch (arithmetic) {
    case Arithmetic::kInt8:
      return HcclType::kInt8;
    case Arithmetic::kInt16:
      return HcclType::kInt16;
    case Arithmetic::kInt32:
      return HcclType::kInt32;
    case Arithmetic::kInt64:
      return HcclType::kInt64;
    case Arithmetic::kUInt16:
      return HcclType::kUInt16;
    case Arithmetic::kUInt32:
      return HcclType::kUInt32;
    case Arithmetic::kUInt64:
      return HcclType::kUInt64;
    case Arithmetic::kFloat16:
      return HcclType::kFloat16;
    case Arithmetic::kBFloat16:
      return HcclType::kBFloat16;
    case Arithmetic::kFloat32:
      return HcclType::kFloat32;
    case Arithmetic::kFloat64:
      return HcclType::kFloat64;
    default:
      return std::nullopt;
  }
}

HcclOp op_of(Reduction reduction) {
  return reduction == Reduction::kProduct ? HcclOp::kProduct
         : reduction == Reduction::kMin   ? HcclOp::kMin
         : reduction == Reduction::kMax   ? HcclOp::kMax
                                          : HcclOp::kSum;
}

// An operation's spans as HCCL counts them. What it has no type for travels as bytes.
class Buffers {
 public:
  Buffers(const std::vector<Span>& spans, uint64_t units, const Endpoint& endpoint)
      : spans_(spans), units_(units), endpoint_(endpoint) {}

  uint64_t count(int rank = 0) const {
    return spans_.empty() ? 0 : driver::span_for(spans_, rank).count * units_;
  }
  void* data(int rank) const {
    return count(rank) == 0 ? endpoint_.scratch : driver::span_for(spans_, rank).data;
  }
  void* start() const {
    const auto first =
        std::ranges::find_if(spans_, [](const Span& span) { return span.count > 0; });
    return first == spans_.end() ? endpoint_.scratch : first->data;
  }

  // Counts and then offsets, by rank. A single span is that of rank `only`.
  std::vector<uint64_t> layout(int only) const {
    std::vector<uint64_t> numbers(2 * endpoint_.size);
    for (uint64_t rank = 0, offset = 0; rank < numbers.size() / 2; offset += numbers[rank++]) {
      numbers[rank] = only < 0 || static_cast<int>(rank) == only ? count(rank) : 0;
      numbers[endpoint_.size + rank] = offset;
    }
    return numbers;
  }

 private:
  const std::vector<Span>& spans_;
  const uint64_t units_;
  const Endpoint& endpoint_;
};

}  // namespace

bool can_reduce(const std::string& chip, Arithmetic arithmetic, Reduction reduction) {
  if (reduction == Reduction::kAverage || reduction == Reduction::kScaledSum) return false;
  switch (arithmetic) {
    case Arithmetic::kInt8:
    case Arithmetic::kInt32:
    case Arithmetic::kInt64:
    case Arithmetic::kFloat16:
    case Arithmetic::kFloat32:
      return true;
    case Arithmetic::kInt16:
    case Arithmetic::kBFloat16:
      return reduction != Reduction::kProduct;
    case Arithmetic::kUInt64:
    case Arithmetic::kFloat64:
      return chip.starts_with("Ascend950");
    default:
      return false;
  }
}

Route route_of(const driver::Operation& operation) {
  // The sizes of these differ from rank to rank, and they connect all pairs at once.
  if (may_block(operation)) return {operation.kind};
  uint64_t largest = 0;
  for (const auto* spans : {&operation.inputs, &operation.outputs}) {
    for (const Span& span : *spans) largest = std::max(largest, span.count);
  }
  return {.kind = operation.kind,
          .arithmetic = operation.dtype.arithmetic,
          .element_size = operation.dtype.size,
          .reduction = operation.reduction,
          .root = operation.peer,
          .count_bits = static_cast<int>(std::bit_width(largest)),
          .is_even = even_count(operation).has_value()};
}

void enqueue(const driver::Operation& operation, const Endpoint& endpoint, Stream& stream) {
  const auto known = type_of(operation.dtype.arithmetic);
  const HcclType type = known.value_or(HcclType::kUInt8);
  const uint64_t units = known ? 1 : operation.dtype.size;
  const Buffers from(operation.inputs, units, endpoint), to(operation.outputs, units, endpoint);
  const HcclOp op = op_of(operation.reduction);
  const int root = operation.peer;
  const auto call = [&](const auto& function, auto... arguments) {
    stream.device().bind();
    function(arguments..., endpoint.communicator, stream.handle());
  };

  switch (operation.kind) {
    case Kind::kBarrier:
      return call(HcclAllReduce, endpoint.scratch, endpoint.scratch, 1, HcclType::kInt32,
                  HcclOp::kMax);
    case Kind::kAllReduce:
      return call(HcclAllReduce, from.start(), to.start(), from.count(), type, op);
    case Kind::kReduce:
      return call(HcclReduce, from.start(), (root == endpoint.rank ? to : from).start(),
                  from.count(), type, op, root);
    case Kind::kBroadcast:
      if (root == endpoint.rank && from.start() != to.start()) {
        stream.copy(to.start(), from.start(), operation.outputs[0].count * operation.dtype.size,
                    driver::CopyKind::kDeviceToDevice);
      }
      return call(HcclBroadcast, to.start(), to.count(), type, root);
    case Kind::kScatter:
      return call(HcclScatter, root == endpoint.rank ? from.start() : nullptr, to.start(),
                  to.count(), type, root);
    // The vendor's uneven forms work only for some layouts of servers, so these go rank by rank.
    case Kind::kReduceScatter:
      if (even_count(operation))
        return call(HcclReduceScatter, from.start(), to.start(), to.count(), type, op);
      for (int rank = 0; rank < endpoint.size; ++rank) {
        call(HcclReduce, from.data(rank), rank == endpoint.rank ? to.start() : from.data(rank),
             from.count(rank), type, op, rank);
      }
      return;
    case Kind::kAllGather:
      if (even_count(operation))
        return call(HcclAllGather, from.start(), to.start(), from.count(), type);
      if (void* own = to.data(endpoint.rank); own != from.start()) {
        stream.copy(own, from.start(), operation.inputs[0].count * operation.dtype.size,
                    driver::CopyKind::kDeviceToDevice);
      }
      for (int rank = 0; rank < endpoint.size; ++rank)
        call(HcclBroadcast, to.data(rank), to.count(rank), type, rank);
      return;
    case Kind::kGather:
    case Kind::kAllToAll: {
      // Even two empty buffers must differ.
      void* target =
          to.start() == from.start() ? static_cast<char*>(endpoint.scratch) + 64 : to.start();
      if (operation.is_declared_even)
        return call(HcclAlltoAll, from.start(), from.count(), type, target, to.count(), type);
      const auto sent = from.layout(root), received = to.layout(-1);
      return call(HcclAlltoAllV, from.start(), sent.data(), sent.data() + endpoint.size, type,
                  target, received.data(), received.data() + endpoint.size, type);
    }
    case Kind::kSend:
      return call(HcclSend, from.start(), from.count(), type, 1 - endpoint.rank);
    case Kind::kRecv:
      return call(HcclRecv, to.start(), to.count(), type, 1 - endpoint.rank);
  }
}

}  // namespace npu::cann
