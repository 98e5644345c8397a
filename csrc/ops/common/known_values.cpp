#include "ops/common/known_values.h"

#include "core/graph/capture.h"

namespace npu::ops {
namespace {

struct Entry {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Keeps the key from being used again.
  const void* data;
  at::ScalarType type;
  int64_t version;
  int64_t count;
  KnownValues values;
};

// The mutex is held for no other call.
std::mutex entries_mutex;
auto& entries = *new std::unordered_map<const c10::StorageImpl*, Entry>;
size_t entries_until_pruning = 0;
std::atomic<bool> has_entries{false};  // Never on the host driver, which then takes no lock.

// Without a version, as in inference mode, a write could go unseen.
bool can_be_known(const at::Tensor& tensor) {
  return tensor.is_privateuseone() &&
         (tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt) &&
         !tensor.is_inference();
}

}  // namespace

const at::Tensor& remember_values(const at::Tensor& tensor, const KnownValues& values) {
  if (!can_be_known(tensor) || tensor.nbytes() != tensor.storage().nbytes()) return tensor;
  // A graph's kernels have not run yet.
  if (current_capture(tensor.device().index())) return tensor;
  const c10::Storage& storage = tensor.storage();
  const std::lock_guard lock(entries_mutex);
  if (entries.size() >= entries_until_pruning) {
    std::erase_if(entries, [](const auto& each) { return each.second.storage.expired(); });
    entries_until_pruning = 2 * entries.size() + 64;
  }
  has_entries = true;
  entries.insert_or_assign(storage.unsafeGetStorageImpl(),
                           Entry{storage.getWeakStorageImpl(), storage.data(), tensor.scalar_type(),
                                 tensor._version(), tensor.numel(), values});
  return tensor;
}

void forget_values(const at::Tensor& tensor) {
  if (!has_entries.load(std::memory_order_relaxed) || !tensor.has_storage()) return;
  const std::lock_guard lock(entries_mutex);
  entries.erase(tensor.storage().unsafeGetStorageImpl());
}

std::optional<KnownValues> known_values(const at::Tensor& tensor) {
  // A graph's inputs get other values before each replay.
  if (!can_be_known(tensor) || current_capture(tensor.device().index())) return std::nullopt;
  const std::lock_guard lock(entries_mutex);
  const auto found = entries.find(tensor.storage().unsafeGetStorageImpl());
  if (found == entries.end()) return std::nullopt;
  const Entry& entry = found->second;
  if (entry.data != tensor.storage().data() || entry.type != tensor.scalar_type() ||
      entry.version != tensor._version()) {
    return std::nullopt;
  }
  const bool is_whole = tensor.is_contiguous() && tensor.numel() == entry.count;
  return is_whole ? entry.values : KnownValues{entry.values.lowest, entry.values.highest};
}

bool is_known_within(const at::Tensor& tensor, int64_t begin, int64_t end) {
  const auto values = known_values(tensor);
  return values && values->lowest >= begin && values->highest < end;
}

}  // namespace npu::ops
