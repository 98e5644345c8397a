#include "ops/cann/known_values.h"

#include "core/graph/capture.h"
#include "ops/cann/call.h"

namespace npu::ops::aclnn {
namespace {

struct Entry {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // Keeps the key from being used again.
  const void* data;
  Dtype type;
  int64_t version;
  int64_t count;
  KnownValues values;
};

// The mutex is held for no other call.
std::mutex entries_mutex;
auto& entries = *new std::unordered_map<const c10::StorageImpl*, Entry>;
size_t entries_until_pruning = 0;

// Without a version, as in inference mode, a write could go unseen.
bool can_be_known(const Tensor& tensor) {
  return tensor.is_privateuseone() && has(kIndices, tensor.scalar_type()) && !tensor.is_inference();
}

}  // namespace

const Tensor& remember_values(const Tensor& tensor, const KnownValues& values) {
  if (!can_be_known(tensor) || tensor.nbytes() != tensor.storage().nbytes()) return tensor;
  // A graph's kernels have not run yet.
  if (current_capture(tensor.device().index())) return tensor;
  const c10::Storage& storage = tensor.storage();
  const std::lock_guard lock(entries_mutex);
  if (entries.size() >= entries_until_pruning) {
    std::erase_if(entries, [](const auto& each) { return each.second.storage.expired(); });
    entries_until_pruning = 2 * entries.size() + 64;
  }
  entries.insert_or_assign(storage.unsafeGetStorageImpl(),
                           Entry{storage.getWeakStorageImpl(), storage.data(), tensor.scalar_type(),
                                 tensor._version(), tensor.numel(), values});
  return tensor;
}

void forget_values(const Tensor& tensor) {
  if (!has(kIndices, tensor.scalar_type())) return;
  const std::lock_guard lock(entries_mutex);
  entries.erase(tensor.storage().unsafeGetStorageImpl());
}

std::optional<KnownValues> known_values(const Tensor& tensor) {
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

bool is_known_within(const Tensor& tensor, int64_t begin, int64_t end) {
  const auto values = known_values(tensor);
  return values && values->lowest >= begin && values->highest < end;
}

}  // namespace npu::ops::aclnn
