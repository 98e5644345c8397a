#include "driver/host/arena.h"

#include <fcntl.h>

#include "driver/error.h"

namespace npu::host {
namespace {

// More addresses than memory, so that fragmentation never fails an allocation that fits.
constexpr size_t kAddressesPerByte = 4;

Error misuse(const char* what) {
  return framework_error(Code::kPointer, "The host driver was asked to ", what, ".");
}

}  // namespace

Arena::Arena(size_t capacity)
    : capacity_(capacity),
      file_(create_memory_file("torch_npu-device",
                               round_up(capacity, kGranularity) * kAddressesPerByte)),
      mapping_(Mapping::of(file_, Mapping::kReadWrite)) {}

void* Arena::reserve(size_t bytes) {
  if (bytes == 0) throw misuse("reserve no memory");
  if (bytes > mapping_->size()) return nullptr;
  bytes = round_up(bytes, kGranularity);
  std::lock_guard lock(mutex_);
  size_t start = 0;
  for (auto [offset, size] : ranges_) {
    if (offset - start >= bytes) break;
    start = offset + size;
  }
  if (bytes > mapping_->size() - start) return nullptr;
  ranges_.emplace(start, bytes);
  return mapping_->data() + start;
}

bool Arena::map(void* piece, size_t bytes) {
  const size_t start = offset_of(piece, bytes);
  std::lock_guard lock(mutex_);
  const auto end_of_previous = [](const Extents& extents, size_t offset) -> size_t {
    const auto next = extents.lower_bound(offset);
    return next == extents.begin() ? 0 : std::prev(next)->first + std::prev(next)->second;
  };
  if (bytes == 0 || start % kGranularity != 0 || bytes % kGranularity != 0 ||
      end_of_previous(ranges_, start + 1) < start + bytes ||
      end_of_previous(pieces_, start + bytes) > start) {
    throw misuse("map a piece that is unaligned, already mapped or outside a reserved range");
  }
  if (bytes > capacity_ - mapped_) return false;
  pieces_.emplace(start, bytes);
  mapped_ += bytes;
  return true;
}

void Arena::unmap(void* piece) {
  std::lock_guard lock(mutex_);
  const auto found = pieces_.find(offset_of(piece, 0));
  if (found == pieces_.end()) throw misuse("free memory that it did not hand out");
  // Gives the pages back to the system, in the peers' mappings too.
  if (fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(found->first), static_cast<off_t>(found->second)) != 0) {
    throw system_error("return device memory to the system");
  }
  mapped_ -= found->second;
  pieces_.erase(found);
}

void Arena::release(void* range) {
  std::lock_guard lock(mutex_);
  const auto found = ranges_.find(offset_of(range, 0));
  if (found == ranges_.end()) throw misuse("release a range that it did not reserve");
  const auto piece = pieces_.lower_bound(found->first);
  if (piece != pieces_.end() && piece->first < found->first + found->second) {
    throw misuse("release a range that is still mapped");
  }
  ranges_.erase(found);
}

size_t Arena::mapped() const {
  std::lock_guard lock(mutex_);
  return mapped_;
}

size_t Arena::offset_of(const void* data, size_t bytes) const {
  const size_t offset =
      reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(mapping_->data());
  if (offset > mapping_->size() || bytes > mapping_->size() - offset) {
    throw misuse("use memory that does not belong to the device");
  }
  return offset;
}

}  // namespace npu::host
