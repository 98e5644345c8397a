// What a KeyValueStore may offer beside its counters, on which many members get in each other's
// way.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace npu::driver {

class GroupBarrier {
 public:
  virtual ~GroupBarrier() = default;
  // Blocks until all members of the group have come with this key, and returns the sum of their
  // votes. Meanwhile it calls `check`, which throws to give up. It leaves no key behind.
  virtual int64_t barrier(const std::string& key, int64_t vote,
                          const std::function<void()>& check) = 0;
};

}  // namespace npu::driver
