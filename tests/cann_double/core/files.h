#pragma once

#include <cstdio>
#include <vector>

#include "core/call.h"

namespace fake {

// Refuses with `code` unless the file holds something shaped like a JSON object.
inline std::string read_json(const char* path, int code) {
  FILE* file = fopen(path, "re");
  REQUIRE(file, code, "cannot read %s: %m", path);
  std::string text;
  for (int letter; (letter = fgetc(file)) != EOF;) text += static_cast<char>(letter);
  fclose(file);
  size_t first = text.find_first_not_of(" \t\r\n\xef\xbb\xbf");
  REQUIRE(first != text.npos && text[first] == '{' && text[text.find_last_not_of(" \t\r\n")] == '}',
          code, "%s is not a JSON object", path);
  return text;
}

// The value of each `"key": 3` or `"key": "3"`, and -1 for any other value.
inline std::vector<int> json_numbers(const std::string& text, const std::string& key) {
  std::vector<int> values;
  for (size_t at = 0; (at = text.find('"' + key + '"', at)) != text.npos;) {
    at = text.find_first_not_of(" \t\r\n:\"", at + key.size() + 2);
    values.push_back(isdigit(text[at]) ? atoi(&text[at]) : -1);
  }
  return values;
}

}  // namespace fake
