// The allocators' settings: PYTORCH_NPU_ALLOC_CONF and the variables beside it.
//
// PyTorch's own parser is not used for them. It reads CUDA's variable and not ours, refuses `true`
// for `True`, and leaves a malformed setting half applied. What is given to it still arrives here.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace npu {

struct AllocatorConfig {
  enum class OomSnapshot { kNone, kWithHistory, kStateOnly };
  // One entry for each power of two from 1 MiB, the first also for all that is smaller.
  using Divisions = std::array<size_t, 16>;

  std::string text;  // As last given.
  size_t large_segment_size = 20 << 20;
  size_t piece_size = 0;  // By which a large expandable segment grows; 0 leaves it to the driver.
  size_t max_split_size = SIZE_MAX;
  size_t max_non_split_rounding = 20 << 20;
  Divisions divisions{};
  double garbage_collection_threshold = 0;
  double memory_fraction = 1;
  bool expandable_segments = false;
  bool reclaims_lazily = false;
  bool rejects_over_limit = false;

  bool pinned_use_background_threads = false;
  size_t pinned_max_round_threshold = SIZE_MAX;
  size_t pinned_max_cached_size = SIZE_MAX;

  bool is_caching = true;
  OomSnapshot oom_snapshot = OomSnapshot::kNone;

  // The size of the block that serves so many bytes.
  size_t rounded(size_t bytes) const;

  bool operator==(const AllocatorConfig&) const = default;
};

// Reads the environment at the first call. The result stays valid, and never changes.
const AllocatorConfig& allocator_config();
// Takes the syntax of PYTORCH_NPU_ALLOC_CONF. A malformed text changes nothing.
void set_allocator_settings(const std::string& text);
// Makes torch._C._accelerator_setAllocatorSettings call the function above.
void follow_torch_allocator_settings();

}  // namespace npu
