#include "distributed/bootstrap/group_store.h"

#include "distributed/bootstrap/tree_exchange.h"
#include "util/running_clock.h"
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

int64_t GroupStore::barrier(const std::string& key, int64_t vote,
                            const std::function<void()>& check) {
  constexpr auto kCheckPeriod = std::chrono::milliseconds(50);
  const auto count = [](const std::vector<std::string>& votes) -> TreeExchange::Decision {
    uint64_t sum = 0;
    for (const std::string& each : votes) sum += std::strtoull(each.c_str(), nullptr, 10);
    return {std::vector(votes.size(), TreeExchange::Answer{concat(sum)}), ""};
  };
  TreeExchange exchange(store_->part(key), rank_, size_, concat(vote), count);
  RunningClock clock;
  for (double waited = 0; !exchange.advance(waited, kCheckPeriod); waited += clock.advance())
    check();
  return static_cast<int64_t>(std::strtoull(exchange.result().answer.c_str(), nullptr, 10));
}

}  // namespace npu::hccl
