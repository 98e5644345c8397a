// Small helpers for building messages.
#pragma once

#include <span>
#include <sstream>
#include <string>

namespace npu {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// "rank 3" or "ranks 1, 2"; a long list is cut short and counted.
std::string name_ranks(std::span<const int> ranks);

}  // namespace npu
