// A host device's memory: one sparse memory file, mapped whole. An address is therefore also a
// file offset, and a peer that holds the file can read any buffer in place.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "driver/api/operation.h"
#include "util/os.h"

namespace npu::host {

class Arena {
 public:
  static constexpr size_t kGranularity = 2 << 20;

  explicit Arena(size_t capacity);

  // As the calls of the same names in driver::Device.
  void* allocate(size_t bytes);
  void* reserve(size_t bytes);
  bool map(void* piece, size_t bytes);
  void unmap(void* piece);
  void release(void* range);
  std::string export_memory(const void* memory, size_t bytes) const;
  void* import_memory(const std::string& key);
  void close_memory(const std::string& key);

  // A collective's buffer that is used again moves to huge pages, which spare every rank
  // that reads it most of its page faults and TLB misses.
  void note_use(const driver::Operation& operation);

  size_t capacity() const { return capacity_; }
  size_t mapped() const;

  const Fd& file() const { return file_; }
  const std::shared_ptr<const Mapping>& mapping() const { return mapping_; }
  // Throws unless all the bytes are in this arena.
  size_t offset_of(const void* data, size_t bytes) const;

 private:
  enum class Use : uint8_t { kNever, kOnce, kAgain };
  using Extents = std::map<size_t, size_t>;  // Offset to size.

  // Needs the mutex. The offset of the new range.
  std::optional<size_t> add_range(size_t bytes, size_t alignment);
  void collapse(size_t offset);

  const size_t capacity_;
  const Fd file_;
  const std::shared_ptr<const Mapping> mapping_;

  // By granule, since it was mapped. A race only miscounts.
  std::vector<std::atomic<Use>> uses_;

  mutable std::mutex mutex_;
  Extents ranges_;
  Extents pieces_;
  size_t mapped_ = 0;
  std::map<std::string, std::unique_ptr<const Mapping>> imports_;  // Of other arenas, by key.
};

}  // namespace npu::host
