#include "core/graph/graph_rng.h"

namespace npu {
namespace {

// A placeholder's offset is a mark, a serial number, and the distance that it has gone.
constexpr int kDistanceBits = 42;
constexpr uint64_t kPlaceholderMark = uint64_t{0x1f} << 58;
std::atomic<uint16_t> placeholders{0};

uint64_t distance_of(RandomPosition position) {
  return position.offset & ((uint64_t{1} << kDistanceBits) - 1);
}

}  // namespace

RandomPosition& GraphRng::placeholder_for(c10::GeneratorImpl& generator, uint64_t seed) {
  for (Source& source : sources_) {
    if (source.generator.unsafeGetGeneratorImpl() == &generator) return source.placeholder;
  }
  at::Generator owner(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(&generator));
  const uint64_t offset = kPlaceholderMark | uint64_t{placeholders++} << kDistanceBits;
  sources_.push_back({std::move(owner), {seed, offset}});
  return sources_.back().placeholder;
}

bool GraphRng::are_related(uint64_t offset, uint64_t other) {
  return offset >> kDistanceBits == other >> kDistanceBits;
}

void GraphRng::advance() {
  for (auto& [generator, placeholder, start] : sources_) {
    const std::lock_guard lock(generator.mutex());
    start = {generator.current_seed(), generator.get_offset()};
    generator.set_offset(start.offset + distance_of(placeholder));
  }
}

RandomPosition GraphRng::resolve(RandomPosition captured) const {
  const auto source = std::ranges::find_if(sources_, [&](const Source& each) {
    return are_related(each.placeholder.offset, captured.offset);
  });
  TORCH_INTERNAL_ASSERT(source != sources_.end());
  return {source->start.seed, source->start.offset + distance_of(captured)};
}

}  // namespace npu
