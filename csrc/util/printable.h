// Text from users and peers, made safe for a terminal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace npu {

inline constexpr uint32_t kNotUtf8 = UINT32_MAX;

struct Character {
  uint32_t code;
  size_t length;
};
// `text` must not be empty.
Character first_character(std::string_view text);

// Replaces control characters, bytes that are not UTF-8 and marks that reorder text with '?'.
std::string printable(std::string_view text, bool keep_newlines = false);

}  // namespace npu
