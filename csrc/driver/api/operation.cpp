#include "driver/api/operation.h"

namespace npu::driver {

std::optional<uint64_t> even_count(const Operation& operation) {
  std::optional<uint64_t> count;
  for (const auto* spans : {&operation.inputs, &operation.outputs}) {
    for (const Span& span : *spans) {
      if (count.value_or(span.count) != span.count) return std::nullopt;
      count = span.count;
    }
  }
  return count.value_or(0);
}

const char* name_of(Kind kind) {
  switch (kind) {
    case Kind::kBarrier:
      return "barrier";
    case Kind::kAllReduce:
      return "all_reduce";
    case Kind::kReduce:
      return "reduce";
    case Kind::kReduceScatter:
      return "reduce_scatter";
    case Kind::kBroadcast:
      return "broadcast";
    case Kind::kAllGather:
      return "all_gather";
    case Kind::kGather:
      return "gather";
    case Kind::kScatter:
      return "scatter";
    case Kind::kAllToAll:
      return "all_to_all";
    case Kind::kSend:
      return "send";
    case Kind::kRecv:
      return "recv";
  }
  return "unknown";
}

const char* name_of(Reduction reduction) {
  switch (reduction) {
    case Reduction::kNone:
      return "none";
    case Reduction::kSum:
      return "SUM";
    case Reduction::kProduct:
      return "PRODUCT";
    case Reduction::kMin:
      return "MIN";
    case Reduction::kMax:
      return "MAX";
    case Reduction::kAverage:
      return "AVG";
    case Reduction::kScaledSum:
      return "PREMUL_SUM";
  }
  return "unknown";
}

}  // namespace npu::driver
