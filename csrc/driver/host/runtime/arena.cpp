#include "driver/host/runtime/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "util/error.h"
#include "util/shared_file.h"

namespace npu::host {
namespace {

// More addresses than memory, so that fragmentation never fails an allocation that fits.
constexpr size_t kAddressesPerByte = 4;
// On a tiny device, each stream's expandable segments still need some.
constexpr size_t kSpareAddresses = 1 << 30;

constexpr int kCollapse = 25;  // MADV_COLLAPSE, of Linux 6.1. Older headers lack it.

constexpr const char* kLabel = "torch_npu-device";

struct Key {
  FileAddress arena;
  uint64_t offset;
  uint64_t bytes;
};

Error misuse(const char* what) {
  return framework_error(Code::kPointer, "The host driver was asked to ", what, ".");
}

}  // namespace

Arena::Arena(size_t capacity)
    : capacity_(capacity),
      file_(create_memory_file(
          kLabel, round_up(capacity, kGranularity) * kAddressesPerByte + kSpareAddresses)),
      mapping_(Mapping::of(file_, Mapping::kReadWrite)),
      uses_(mapping_->size() / kGranularity) {}

void* Arena::allocate(size_t bytes) {
  if (bytes == 0) throw misuse("allocate no memory");
  if (bytes > capacity_) return nullptr;
  // Without a cache above, every tiny tensor comes here.
  const size_t page = getpagesize();
  const size_t alignment = bytes < kGranularity ? page : kGranularity;
  bytes = round_up(bytes, page);
  std::lock_guard lock(mutex_);
  const auto start = bytes > capacity_ - mapped_ ? std::nullopt : add_range(bytes, alignment);
  if (!start) return nullptr;
  pieces_.emplace(*start, bytes);
  mapped_ += bytes;
  return mapping_->data() + *start;
}

void* Arena::reserve(size_t bytes) {
  if (bytes == 0) throw misuse("reserve no memory");
  if (bytes > mapping_->size()) return nullptr;
  std::lock_guard lock(mutex_);
  const auto start = add_range(round_up(bytes, kGranularity), kGranularity);
  return start ? mapping_->data() + *start : nullptr;
}

std::optional<size_t> Arena::add_range(size_t bytes, size_t alignment) {
  size_t start = 0;
  for (auto [offset, size] : ranges_) {
    if (offset >= start + bytes) break;
    start = round_up(offset + size, alignment);
  }
  if (start + bytes > mapping_->size()) return std::nullopt;
  ranges_.emplace(start, bytes);
  return start;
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
  for (size_t done = 0; done < found->second; done += kGranularity)
    uses_[(found->first + done) / kGranularity] = Use::kNever;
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

std::string Arena::export_memory(const void* memory, size_t bytes) const {
  return to_handle(Key{address_of(file_), offset_of(memory, bytes), bytes});
}

void* Arena::import_memory(const std::string& key) {
  const auto [arena, offset, bytes] = from_handle<Key>(key);
  auto part = Mapping::of_part(open_shared_file(arena, kLabel), offset, bytes);
  std::lock_guard lock(mutex_);
  const auto [entry, is_new] = imports_.emplace(key, std::move(part));
  if (!is_new) throw misuse("import the same memory twice");
  return entry->second->data();
}

void Arena::close_memory(const std::string& key) {
  std::lock_guard lock(mutex_);
  imports_.erase(key);  // An exporter holds nothing.
}

void Arena::note_use(const driver::Operation& operation) {
  const auto for_each_granule = [&](auto visit) {
    for (const auto* spans : {&operation.inputs, &operation.outputs}) {
      for (const auto& [data, count] : *spans) {
        if (count == 0) continue;
        const size_t bytes = count * operation.dtype.size, start = offset_of(data, bytes);
        for (size_t at = start / kGranularity; at * kGranularity < start + bytes; ++at) visit(at);
      }
    }
  };
  // Moving a granule costs a copy of it, which a buffer that is sent only once would not repay. In
  // two passes, since a granule may hold several of the spans.
  for_each_granule([&](size_t at) {
    if (uses_[at] == Use::kOnce && uses_[at].exchange(Use::kAgain) == Use::kOnce)
      collapse(at * kGranularity);
  });
  for_each_granule([&](size_t at) {
    if (uses_[at] == Use::kNever) uses_[at] = Use::kOnce;
  });
}

void Arena::collapse(size_t offset) {
  std::lock_guard lock(mutex_);
  // It fills the holes too, and only unmapping a piece would give those back.
  const auto next = pieces_.upper_bound(offset);
  if (next == pieces_.begin()) return;
  if (const auto [start, bytes] = *std::prev(next); start + bytes < offset + kGranularity) return;
  // Where the kernel cannot or will not, the small pages serve.
  madvise(mapping_->data() + offset, kGranularity, kCollapse);
}

size_t Arena::mapped() const {
  std::lock_guard lock(mutex_);
  return mapped_;
}

size_t Arena::offset_of(const void* data, size_t bytes) const {
  const size_t offset =
      reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(mapping_->data());
  if (offset > mapping_->size() || bytes > mapping_->size() - offset) {
    throw misuse(
        "use memory that does not belong to the device. Other processes cannot reach a "
        "tensor that was received from a process or came from a pluggable allocator: copy it into "
        "an ordinary one");
  }
  return offset;
}

}  // namespace npu::host
