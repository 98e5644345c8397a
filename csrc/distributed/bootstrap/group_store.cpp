#include "distributed/bootstrap/group_store.h"

#include "util/text.h"

namespace npu::hccl {

int64_t GroupStore::add(const std::string& key, int64_t amount) {
  const std::lock_guard lock(mutex_);
  Share& share = shares_[key];
  share.total += amount;
  std::string count;
  int64_t writes = 0, sum = 0;
  store_->update(key, [&](const AuthenticatedStore::Value& old) -> AuthenticatedStore::Value {
    std::istringstream fields(old.value_or(""));
    const bool is_intact =
        fields >> count >> writes >> sum && writes >= share.counts[count].writes_seen;
    if (!is_intact) {
      count = random_token();
      writes = sum = 0;
    }
    const int64_t owed = share.total - (is_intact ? share.counts[count].added : 0);
    if (is_intact && owed == 0) return std::nullopt;
    return concat(count, " ", ++writes, " ", sum += owed);
  });
  share.counts[count] = {share.total, writes};
  return sum;
}

void GroupStore::remove(const std::string& key) {
  const std::lock_guard lock(mutex_);
  shares_.erase(key);
  store_->deleteKey(key);
}

}  // namespace npu::hccl
