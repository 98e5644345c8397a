#include "driver/archive.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "driver/error.h"
#include "driver/printable.h"

namespace npu {

std::vector<std::string_view> split_names(std::string_view list) {
  std::vector<std::string_view> names;
  for (size_t start = 0; start < list.size();
       start = list.find_first_not_of(", ", start + names.back().size())) {
    names.push_back(list.substr(start, list.find(',', start) - start));
  }
  return names;
}

void JsonReader::finish() {
  take("");
  if (!rest_.empty()) refuse("the end");
}

bool JsonReader::take(std::string_view token) {
  while (!rest_.empty() && static_cast<uint8_t>(rest_.front()) <= ' ') rest_.remove_prefix(1);
  if (!rest_.starts_with(token)) return false;
  rest_.remove_prefix(token.size());
  return true;
}

void JsonReader::expect(char token) {
  const char text[] = {token, '\0'};
  if (!take({text, 1})) refuse(text);
}

bool JsonReader::open(char opening, char closing) {
  expect(opening);
  return !take({&closing, 1});
}

bool JsonReader::next(char closing) {
  if (take(",")) return true;
  expect(closing);
  return false;
}

void JsonReader::read_key(std::string& key) {
  read(key);
  expect(':');
}

void JsonReader::read(bool& value) {
  value = take("true");
  if (!value && !take("false")) refuse("true or false");
}

void JsonReader::read(int64_t& value) {
  take("");
  const auto parsed = std::from_chars(rest_.begin(), rest_.end(), value);
  // Within these bounds, sums and differences cannot overflow.
  if (parsed.ec != std::errc() || value > INT64_MAX / 4 || value < INT64_MIN / 4) {
    refuse("a whole number");
  }
  rest_ = {parsed.ptr, rest_.end()};
}

void JsonReader::read(int& value) {
  int64_t wide = 0;
  read(wide);
  value = static_cast<int>(wide);
  if (value != wide) refuse("a smaller number");
}

void JsonReader::read(double& value) {
  take("");
  const auto parsed = std::from_chars(rest_.begin(), rest_.end(), value);
  if (parsed.ec != std::errc() || !std::isfinite(value)) refuse("a number");
  rest_ = {parsed.ptr, rest_.end()};
}

void JsonReader::read(std::string& value) {
  expect('"');
  value.clear();
  while (true) {
    const auto stop = std::ranges::find_if(rest_, [](char c) { return c == '"' || c == '\\'; });
    if (stop == rest_.end()) refuse("the end of a string");
    value.append(rest_.begin(), stop);
    rest_ = {stop + 1, rest_.end()};
    if (*stop == '"') return;
    read_escape(value);
  }
}

void JsonReader::read_escape(std::string& value) {
  const size_t simple = rest_.empty() ? rest_.npos : std::string_view("\"\\/bfnrt").find(rest_[0]);
  if (simple != rest_.npos) {
    value += "\"\\/\b\f\n\r\t"[simple];
    return rest_.remove_prefix(1);
  }
  const auto read_unit = [&] {
    uint32_t unit = 0;
    if (rest_.size() < 5 || rest_[0] != 'u' ||
        std::from_chars(&rest_[1], &rest_[1] + 4, unit, 16).ptr != &rest_[1] + 4) {
      refuse("an escape");
    }
    rest_.remove_prefix(5);
    return unit;
  };
  uint32_t code = read_unit();
  if (code >= 0xd800 && code < 0xdc00 && rest_.starts_with("\\u")) {
    rest_.remove_prefix(1);
    code = 0x10000 + ((code & 0x3ff) << 10) + (read_unit() & 0x3ff);
  }
  const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
  value += static_cast<char>(more == 0 ? code : (0xff80 >> more) | (code >> 6 * more));
  for (int i = more - 1; i >= 0; --i) value += static_cast<char>(0x80 | ((code >> 6 * i) & 0x3f));
}

void JsonReader::skip(int depth) {
  constexpr int kDeepest = 64;
  if (depth > kDeepest) refuse("less nesting");
  if (take("null") || take("true") || take("false")) return;
  std::string text;
  double number = 0;
  if (rest_.starts_with('[')) {
    for (bool more = open('[', ']'); more; more = next(']')) skip(depth + 1);
  } else if (rest_.starts_with('{')) {
    for (bool more = open('{', '}'); more; more = next('}')) {
      read_key(text);
      skip(depth + 1);
    }
  } else {
    rest_.starts_with('"') ? read(text) : read(number);
  }
}

void JsonReader::refuse(const char* expected) const {
  throw dist_error(Code::kValue, "Malformed JSON: expected ", expected, " at byte ",
                   size_ - rest_.size(), ".");
}

}  // namespace npu
