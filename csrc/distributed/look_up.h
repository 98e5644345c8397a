#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace npu::hccl {

// Store::get would wait for a missing key, beyond the reach of signals.
inline std::optional<std::string> look_up(c10d::Store& store, const std::string& key) {
  if (!store.check({key})) return std::nullopt;
  return store.get_to_str(key);
}

}  // namespace npu::hccl
