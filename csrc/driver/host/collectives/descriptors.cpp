#include "driver/host/collectives/descriptors.h"

#include <algorithm>
#include <cstring>

namespace npu::host {

using driver::Reduction;
using driver::Span;
using driver::span_for;

constexpr size_t kLinesPrefetched = 6;  // About all that a small collective has.

void Descriptors::post() {
  number_ = ++group_.collectives.started;
  if (number_ == 1) {
    for (int rank : group_.topology().locals()) group_.share_memory_with(rank);
  }
  const size_t size = operation_.dtype.size;
  uint64_t input_bytes = 0;
  for (const Span& span : operation_.inputs) input_bytes += span.count * size;

  Descriptor& mine = of(group_.topology().rank);
  mine = {signature_, operation_.scale, static_cast<uint32_t>(operation_.inputs.size()),
          static_cast<uint32_t>(operation_.outputs.size()), input_bytes <= kPayloadBytes};
  const auto in_arena = [&, &arena = group_.device().arena()](const Span& span) -> Piece {
    return {span.count == 0 ? 0 : arena.offset_of(span.data, span.count * size), span.count};
  };
  uint64_t used = 0;
  const auto in_payload = [&](const Span& span) -> Piece {
    if (span.count > 0) std::memcpy(mine.payload() + used, span.data, span.count * size);
    return {std::exchange(used, used + span.count * size), span.count};
  };
  if (!mine.has_payload) group_.device().arena().note_use(operation_);
  Piece* piece = mine.pieces();
  for (const Span& span : operation_.inputs) {
    *piece++ = mine.has_payload ? in_payload(span) : in_arena(span);
  }
  uint64_t all_bytes = input_bytes;
  for (const Span& span : operation_.outputs) {
    *piece++ = in_arena(span);
    const bool in_place = input_bytes > 0 && span.data == operation_.inputs.front().data;
    if (!in_place) all_bytes += span.count * size;
  }
  footprint_ = all_bytes * group_.topology().locals().size();
}

void Descriptors::verify() const {
  const std::vector<int>& locals = group_.topology().locals();
  // Other cores have just written these, and the misses can overlap.
  for (int rank : locals) {
    const auto* start = reinterpret_cast<const std::byte*>(&of(rank));
    for (size_t line = 0; line < kLinesPrefetched; ++line)
      __builtin_prefetch(start + line * kCacheLine);
  }
  bool uneven = false;
  for (int rank : locals) {
    if (number_ == 1) {
      group_.memory_of(rank, 0, 0);
      for (int other : locals) group_.check_devices_differ(rank, other);
    }
    const Signature& theirs = of(rank).signature;
    if (!signature_.agrees_with(theirs)) throw mismatch(list_calls());
    uneven |= theirs.count == Signature::kUneven;
  }
  if (!uneven) return;
  for (int source : locals) {
    for (int destination : locals) {
      if (!signature_.flows(source, destination)) continue;
      const uint64_t given = offered(source, destination), wanted = expected(destination, source);
      if (given != wanted) throw count_mismatch(source, given, destination, wanted);
    }
  }
  if (signature_.reduction == Reduction::kNone) return;
  // What goes to another node is reduced here first, before that node can object.
  for (int source : locals) {
    for (int destination = 0; destination < group_.topology().size(); ++destination) {
      if (offered(source, destination) == offered(locals.front(), destination)) continue;
      throw mismatch(concat(
          "  In ", name_of(operation_.kind), ", ", group_.name_ranks({locals.front(), source}),
          " send ", offered(locals.front(), destination), " and ", offered(source, destination),
          " elements to ", group_.name_ranks({destination}), ".\n"));
    }
  }
}

bool Descriptors::all_have_payloads() const {
  return std::ranges::all_of(group_.topology().locals(),
                             [&](int rank) { return of(rank).has_payload; });
}

uint64_t Descriptors::offered(int source, int destination) const {
  return span_for(of(source).inputs(), destination).count;
}

uint64_t Descriptors::expected(int destination, int source) const {
  return span_for(of(destination).outputs(), source).count;
}

const std::byte* Descriptors::input(int source, int destination) const {
  Descriptor& theirs = of(source);
  const Piece piece = span_for(theirs.inputs(), destination);
  if (theirs.has_payload) return theirs.payload() + piece.offset;
  return group_.memory_of(source, piece.offset, piece.count * operation_.dtype.size);
}

const std::byte* Descriptors::output(int rank) const {
  const Piece piece = of(rank).outputs().front();
  return group_.memory_of(rank, piece.offset, piece.count * operation_.dtype.size);
}

ReduceJob Descriptors::last_reduction(uint64_t count) const {
  const bool average = operation_.reduction == Reduction::kAverage;
  return {.arithmetic = operation_.dtype.arithmetic,
          .reduction = operation_.reduction,
          .sources = nullptr,
          .source_count = 0,
          .destination = nullptr,
          .count = count,
          .divisor = average ? group_.topology().size() : 1};
}

void Descriptors::reduce(int destination, uint64_t begin, uint64_t count, void* result,
                         bool partial) const {
  const void* sources[kMostDevices];
  double scales[kMostDevices];
  ReduceJob job = last_reduction(count);
  for (int rank : group_.topology().locals()) {
    sources[job.source_count] = input(rank, destination) + begin * operation_.dtype.size;
    scales[job.source_count++] = of(rank).scale;
  }
  job.sources = sources;
  job.destination = result;
  if (operation_.reduction == Reduction::kScaledSum) job.scales = scales;
  job.wide_destination = partial;
  if (partial) job.divisor = 1;
  links_.carry(LinkFaults::kEverySource, [&] { host::reduce(job); });
}

Error Descriptors::mismatch(const std::string& detail) const {
  return dist_error(Code::kHccl, "Collective mismatch: ranks disagree about collective ", number_,
                    " of group '", group_.name(), "'.\n", detail,
                    "Every rank must make the same calls in the same order, with sizes and ",
                    "dtypes that fit together.");
}

Error Descriptors::count_mismatch(int source, uint64_t offered, int destination,
                                  uint64_t expected) const {
  return mismatch(concat("  In ", name_of(operation_.kind), ", ", group_.name_ranks({source}),
                         " sends ", offered, " elements to ", group_.name_ranks({destination}),
                         ", which expects ", expected, ".\n"));
}

std::string Descriptors::list_calls() const {
  std::map<std::string, std::vector<int>> callers;
  for (int rank : group_.topology().locals()) {
    callers[of(rank).signature.describe(group_.global_ranks())].push_back(rank);
  }
  std::string text;
  for (const auto& [call, ranks] : callers) {
    text += concat("  ", group_.name_ranks(ranks), " called ", call, "\n");
  }
  return text;
}

}  // namespace npu::host
