#include "util/printable.h"

#include <bit>

namespace npu {

Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text.front());
  if (lead < 0x80) return {lead, 1};
  constexpr Character kBad{kNotUtf8, 1};
  constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  const size_t length = std::countl_one(lead);
  if (length < 2 || length > 4 || length > text.size()) return kBad;
  uint32_t code = lead & (0x7f >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80) return kBad;
    code = code << 6 | (text[i] & 0x3f);
  }
  const bool is_valid = code >= kSmallest[length] && code <= 0x10ffff && code >> 11 != 0x1b;
  return is_valid ? Character{code, length} : kBad;
}

std::string printable(std::string_view text, bool keep_newlines) {
  std::string safe;
  while (!text.empty()) {
    const auto [code, length] = first_character(text);
    const auto within = [code](uint32_t first, uint32_t last) {
      return code >= first && code <= last;
    };
    const bool is_unsafe = (code < ' ' && !(keep_newlines && code == '\n')) || within(0x7f, 0x9f) ||
                           within(0x2028, 0x202e) || within(0x2066, 0x2069) || code == kNotUtf8;
    safe += is_unsafe ? "?" : text.substr(0, length);
    text.remove_prefix(length);
  }
  return safe;
}

}  // namespace npu
