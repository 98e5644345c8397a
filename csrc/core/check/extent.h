// Which bytes of its storage a tensor covers, and sets of such bytes.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>

namespace npu {

enum class Access { kRead, kOverwrite, kUnknown };

struct Extent {
  // Nothing for a tensor of another kind of device, or without elements or memory.
  static std::optional<Extent> of(const at::Tensor& tensor);
  static std::optional<Extent> on_any_device(const at::Tensor& tensor);
  static Extent of_bytes(const void* data, size_t size) { return {data, 0, size, {}, {}}; }

  // In bytes from `base`, like `begin`: behind the last element.
  size_t end() const;
  const std::byte* first_byte() const { return static_cast<const std::byte*>(base) + begin; }
  // Whether they share a byte, whatever their storages. Yes if that is too much work to rule out.
  bool overlaps(const Extent& other) const;
  auto operator<=>(const Extent&) const = default;

  const void* base;  // The storage's data.
  size_t begin;
  size_t item_size;
  std::vector<int64_t> sizes, strides;
};

// Bytes of one storage. An extent of more than a million separate pieces is not followed: it
// removes nothing, and overlaps all that lies between its ends.
class ByteRanges {
 public:
  // The first `size` bytes.
  explicit ByteRanges(size_t size) : ends_{{0, size}} {}

  bool is_empty() const { return ends_.empty(); }
  bool overlaps(const Extent& extent) const;
  void remove(const Extent& extent);

 private:
  bool overlaps(size_t begin, size_t end) const;
  void remove(size_t begin, size_t end);

  std::map<size_t, size_t> ends_;  // Of each range, by its start.
};

}  // namespace npu
