#include "driver/host/collectives/signature.h"

#include <cstring>

#include "util/text.h"

namespace npu::host {

using driver::Kind;

Signature Signature::of(const driver::Operation& operation) {
  return {operation.kind, operation.reduction, operation.dtype,
          is_p2p(operation.kind) ? operation.tag : operation.peer,
          even_count(operation).value_or(kUneven)};
}

bool Signature::agrees_with(const Signature& other) const {
  const bool kinds_fit =
      is_p2p(kind) ? is_p2p(other.kind) && kind != other.kind : kind == other.kind;
  return kinds_fit && reduction == other.reduction && dtype == other.dtype && root == other.root &&
         (count == other.count || count == kUneven || other.count == kUneven);
}

bool Signature::flows(int source, int destination) const {
  switch (kind) {
    case Kind::kBarrier:
      return false;
    case Kind::kBroadcast:
    case Kind::kScatter:
      return source == root;
    case Kind::kReduce:
    case Kind::kGather:
      return destination == root;
    default:
      return true;
  }
}

std::string Signature::describe(std::span<const int> global_ranks) const {
  if (kind == Kind::kBarrier) return "barrier()";
  const std::string_view type(dtype.name, strnlen(dtype.name, sizeof(dtype.name)));
  std::string text =
      concat(name_of(kind), "(", count == kUneven ? "uneven" : concat(count, " x"), " ", type);
  if (reduction != driver::Reduction::kNone) text += concat(", ", name_of(reduction));
  if (is_p2p(kind)) {
    if (root != 0) text += concat(", tag ", root);
  } else if (root >= 0 && root < std::ssize(global_ranks)) {
    text += concat(", root ", global_ranks[root]);
  }
  return text + ")";
}

}  // namespace npu::host
