#include "driver/host/collectives/collective.h"

#include "driver/host/collectives/copy.h"
#include "driver/host/collectives/cross_node.h"

namespace npu::host {

using driver::Kind;
using driver::Reduction;
using driver::Span;
using driver::span_for;

bool Collective::run(Deadline pause) {
  while (step_ == Step::kPost ||
         group_->await_barrier(pause, step_ == Step::kRead ? 0 : descriptors_.footprint())) {
    const std::optional<Step> next = take_step();
    if (!next) {
      links_.corrupt();
      return true;
    }
    step_ = *next;
    group_->arrive();
  }
  return false;
}

std::optional<Collective::Step> Collective::take_step() {
  switch (step_) {
    case Step::kPost:
      descriptors_.post();
      return Step::kRead;
    case Step::kRead:
      descriptors_.verify();
      return read();
    case Step::kGatherSlices:
      gather_slices();
      return Step::kLeave;
    case Step::kLeave:
      break;
  }
  return std::nullopt;
}

std::optional<Collective::Step> Collective::read() {
  const Topology& topology = group_->topology();
  if (has_link_faults) {
    for (int source : topology.locals()) {
      if (descriptors_.signature().flows(source, topology.rank)) links_.expect(source);
    }
  }
  const bool reduces = operation_.reduction != Reduction::kNone;
  if (!reduces) copy_from_locals();
  if (topology.node_count() > 1) {
    cross_nodes(*group_, operation_, descriptors_);
    return std::nullopt;
  }
  const bool small = descriptors_.all_have_payloads();
  if (reduces && !operation_.outputs.empty()) {
    const Span& output = operation_.outputs.front();
    if (operation_.kind == Kind::kAllReduce && !small) {
      const auto [begin, end] = slice(topology.slot);
      auto* result = static_cast<std::byte*>(output.data) + begin * operation_.dtype.size;
      descriptors_.reduce(topology.rank, begin, end - begin, result, /*partial=*/false);
      return Step::kGatherSlices;
    }
    descriptors_.reduce(topology.rank, 0, output.count, output.data, /*partial=*/false);
  }
  return small ? std::nullopt : std::optional(Step::kLeave);
}

void Collective::copy_from_locals() {
  const Topology& topology = group_->topology();
  const std::vector<int>& locals = topology.locals();
  const size_t footprint = descriptors_.footprint();
  // Each rank starts with itself, so that they do not all read the same peer at once.
  for (size_t turn = 0; turn < locals.size(); ++turn) {
    const int source = locals[(topology.slot + turn) % locals.size()];
    if (!descriptors_.signature().flows(source, topology.rank)) continue;
    const Span& output = span_for(operation_.outputs, source);
    const void* input = descriptors_.input(source, topology.rank);
    if (input == output.data) continue;
    const size_t bytes = output.count * operation_.dtype.size;
    links_.carry(source, [&] { copy_part(output.data, input, bytes, footprint); });
  }
}

void Collective::gather_slices() {
  const Topology& topology = group_->topology();
  const size_t size = operation_.dtype.size;
  auto* result = static_cast<std::byte*>(operation_.outputs.front().data);
  for (int turn = 1; turn < topology.size(); ++turn) {
    const int slot = (topology.slot + turn) % topology.size();
    const auto [begin, end] = slice(slot);
    const size_t offset = begin * size, bytes = (end - begin) * size;
    const int source = topology.locals()[slot];
    links_.carry(source, [&] {
      copy_part(result + offset, descriptors_.output(source) + offset, bytes,
                descriptors_.footprint());
    });
  }
}

std::pair<uint64_t, uint64_t> Collective::slice(int slot) const {
  const uint64_t count = operation_.outputs.front().count;
  const uint64_t ranks = group_->topology().size();
  // Whole cache lines, whatever the dtype.
  const uint64_t share = round_up((count + ranks - 1) / ranks, kCacheLine);
  return {std::min(count, slot * share), std::min(count, (slot + 1) * share)};
}

}  // namespace npu::host
