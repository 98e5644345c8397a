// Writes structs that list their fields (NPU_FIELDS) as JSON or as a pickle, and reads them back
// from JSON. It runs where Python cannot: a rank that holds the GIL must still be described.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#define NPU_FIELDS(...)                           \
  static constexpr char kFields[] = #__VA_ARGS__; \
  auto fields() {                                 \
    return std::tie(__VA_ARGS__);                 \
  }                                               \
  auto fields() const {                           \
    return std::tie(__VA_ARGS__);                 \
  }

namespace npu {

template <typename T>
concept Record = requires { T::kFields; };

std::vector<std::string_view> split_names(std::string_view list);

template <typename T, typename Visit>
void for_each_field(T& record, Visit visit) {
  static const auto& names = *new std::vector(split_names(T::kFields));
  size_t index = 0;
  std::apply([&](auto&... field) { (visit(names[index++], field), ...); }, record.fields());
}

enum class Format { kJson, kPickle };

class Writer {
 public:
  explicit Writer(Format format);
  std::string finish();

  void write(bool value);
  void write(int64_t value);
  void write(int value) { write(int64_t{value}); }
  void write(double value);
  void write(std::string_view value);  // Bytes that are not UTF-8 become '?'.

  template <typename T>
  void write(const std::optional<T>& value) {
    value ? write(*value) : put("null,", "N");
  }
  template <typename T>
  void write(const std::vector<T>& items) {
    put("[", "](");
    for (const T& item : items) write(item);
    close("],", "e");
  }
  template <typename T>
  void write(const std::pair<T, T>& pair) {
    put("[", "(");
    write(pair.first);
    write(pair.second);
    close("],", "t");
  }
  template <typename T>
  void write(const std::map<std::string, T>& entries) {
    put("{", "}(");
    for (const auto& [key, value] : entries) write_entry(key, value);
    close("},", "u");
  }
  template <Record T>
  void write(const T& record) {
    put("{", "}(");
    for_each_field(record,
                   [&](std::string_view name, const auto& value) { write_entry(name, value); });
    close("},", "u");
  }

 private:
  template <typename T>
  void write_entry(std::string_view key, const T& value) {
    write(key);
    if (is_json_) text_.back() = ':';
    write(value);
  }
  void put(std::string_view json, std::string_view pickle) { text_ += is_json_ ? json : pickle; }
  void close(std::string_view json, std::string_view pickle);

  const bool is_json_;
  std::string text_;  // In JSON every value ends with a comma, until its container closes.
};

// For untrusted text: it throws npu::Error on anything malformed. Unknown fields are skipped, and
// missing or null ones keep their defaults.
class JsonReader {
 public:
  explicit JsonReader(std::string_view text) : rest_(text), size_(text.size()) {}
  void finish();

  void read(bool& value);
  void read(int64_t& value);
  void read(int& value);
  void read(double& value);
  void read(std::string& value);

  template <typename T>
  void read(std::vector<T>& items) {
    items.clear();
    for (bool more = open('[', ']'); more; more = next(']')) read(items.emplace_back());
  }
  template <Record T>
  void read(T& record) {
    std::string key;
    for (bool more = open('{', '}'); more; more = next('}')) {
      read_key(key);
      bool done = take("null");
      for_each_field(record, [&](std::string_view name, auto& value) {
        if (done || name != key) return;
        read(value);
        done = true;
      });
      if (!done) skip(0);
    }
  }

 private:
  bool take(std::string_view token);
  void expect(char token);
  bool open(char opening, char closing);
  bool next(char closing);
  void read_key(std::string& key);
  void read_escape(std::string& value);
  void skip(int depth);
  [[noreturn]] void refuse(const char* expected) const;

  std::string_view rest_;
  const size_t size_;
};

template <typename T>
std::string serialize(const T& value, Format format = Format::kJson) {
  Writer writer(format);
  writer.write(value);
  return writer.finish();
}

template <typename T>
T parse(std::string_view json) {
  JsonReader reader(json);
  T value;
  reader.read(value);
  reader.finish();
  return value;
}

template <typename T>
std::optional<T> try_parse(std::string_view json) {
  try {
    return parse<T>(json);
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

}  // namespace npu
