#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace npu::sanitizer {

// A point on one stream. Streams are numbered in the order of their first use.
struct Epoch {
  size_t stream;
  uint64_t time;
};

// How much of each stream's work is known to have ended before some point.
class VectorClock {
 public:
  Epoch of(size_t stream) const { return {stream, stream < times_.size() ? times_[stream] : 0}; }
  bool is_after(Epoch epoch) const { return epoch.time <= of(epoch.stream).time; }

  void advance(size_t stream) {
    times_.resize(std::max(times_.size(), stream + 1));
    ++times_[stream];
  }

  void join(const VectorClock& other) {
    times_.resize(std::max(times_.size(), other.times_.size()));
    for (size_t i = 0; i < other.times_.size(); ++i) {
      times_[i] = std::max(times_[i], other.times_[i]);
    }
  }

 private:
  std::vector<uint64_t> times_;
};

}  // namespace npu::sanitizer
