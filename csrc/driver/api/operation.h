// A collective or a point-to-point transfer, as a value that can be launched again.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace npu::driver {

// Spans that each kind takes, on a rank that has the role; n is the size of the group.
enum class Kind : uint8_t {
  //                 inputs     outputs
  kBarrier,        // 0          0
  kAllReduce,      // 1          1
  kReduce,         // 1          1 (root)
  kReduceScatter,  // n          1
  kBroadcast,      // 1 (root)   1
  kAllGather,      // 1          n
  kGather,         // 1          n (root)
  kScatter,        // n (root)   1
  kAllToAll,       // n          n
  kSend,           // 1          0
  kRecv,           // 0          1
};

enum class Reduction : uint8_t { kNone, kSum, kProduct, kMin, kMax, kAverage, kScaledSum };

// How to compute with an element. kOpaque elements can only be moved.
enum class Arithmetic : uint8_t {
  kOpaque,
  kBool,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
};

// Plain bytes, because ranks compare it through shared memory and the network.
struct DType {
  DType() = default;
  DType(std::string_view type_name, uint8_t element_size, Arithmetic how)
      : arithmetic(how), size(element_size) {
    type_name.copy(name, sizeof(name) - 1);
  }
  bool operator==(const DType&) const = default;

  Arithmetic arithmetic = Arithmetic::kOpaque;
  uint8_t size = 1;
  char name[22] = {};
};

// Device memory. Counts are in elements, and may differ from span to span.
struct Span {
  void* data = nullptr;
  uint64_t count = 0;
};

struct Operation {
  Kind kind = Kind::kBarrier;
  DType dtype{};
  Reduction reduction = Reduction::kNone;
  double scale = 1;  // This rank's factor in kScaledSum.
  int peer = -1;     // The root, or the other end of a transfer, as a rank of the group.
  int tag = 0;       // Transfers match in order; the tags of a matched pair must agree.
  // Of an all-to-all whose caller gave no sizes. Equal spans alone say nothing of other ranks'.
  bool is_declared_even = false;
  // An input and an output may overlap only by being the same span, from this rank to itself.
  std::vector<Span> inputs{};
  std::vector<Span> outputs{};
};

inline bool is_p2p(Kind kind) {
  return kind == Kind::kSend || kind == Kind::kRecv;
}

// The count that all spans have, if they have one.
std::optional<uint64_t> even_count(const Operation& operation);

// The names of torch.distributed: "all_reduce", "SUM".
const char* name_of(Kind kind);
const char* name_of(Reduction reduction);

// The span that concerns `rank`, of a list with one span per rank or one for all.
template <typename Spans>
const auto& span_for(const Spans& spans, int rank) {
  return spans[spans.size() == 1 ? 0 : rank];
}

}  // namespace npu::driver
