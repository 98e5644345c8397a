// Reads structs that list their fields (NPU_FIELDS) from JSON.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#define NPU_FIELDS(...)                           \
  static constexpr char kFields[] = #__VA_ARGS__; \
  auto fields() {                                 \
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
T parse(std::string_view json) {
  JsonReader reader(json);
  T value;
  reader.read(value);
  reader.finish();
  return value;
}

}  // namespace npu
