#include "core/graph_draws.h"

namespace npu {
namespace {

// A stand-in's offset is a mark, a serial number, and the distance that it has gone.
constexpr int kDistanceBits = 42;
constexpr uint64_t kStandInMark = uint64_t{0x1f} << 58;
std::atomic<uint16_t> stand_ins{0};

uint64_t distance_of(RandomPosition position) {
  return position.offset & ((uint64_t{1} << kDistanceBits) - 1);
}

}  // namespace

RandomPosition& GraphDraws::stand_in_for(c10::GeneratorImpl& generator, uint64_t seed) {
  for (Source& source : sources_) {
    if (source.generator.unsafeGetGeneratorImpl() == &generator) return source.stand_in;
  }
  at::Generator owner(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(&generator));
  const uint64_t offset = kStandInMark | uint64_t{stand_ins++} << kDistanceBits;
  sources_.push_back({std::move(owner), {seed, offset}});
  return sources_.back().stand_in;
}

bool GraphDraws::are_related(uint64_t offset, uint64_t other) {
  return offset >> kDistanceBits == other >> kDistanceBits;
}

void GraphDraws::advance() {
  for (auto& [generator, stand_in, start] : sources_) {
    const std::lock_guard lock(generator.mutex());
    start = {generator.current_seed(), generator.get_offset()};
    generator.set_offset(start.offset + distance_of(stand_in));
  }
}

RandomPosition GraphDraws::resolve(RandomPosition captured) const {
  const auto source = std::ranges::find_if(sources_, [&](const Source& each) {
    return are_related(each.stand_in.offset, captured.offset);
  });
  TORCH_INTERNAL_ASSERT(source != sources_.end());
  return {source->start.seed, source->start.offset + distance_of(captured)};
}

}  // namespace npu
