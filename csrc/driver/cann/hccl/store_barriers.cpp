#include "driver/cann/hccl/store_barriers.h"

#include <algorithm>
#include <thread>
#include <tuple>
#include <utility>

#include "driver/api/group_barrier.h"
#include "util/text.h"

namespace npu::cann {
namespace {

constexpr auto kLongestPollPause = std::chrono::milliseconds(50);
constexpr auto kLockAttempt = std::chrono::milliseconds(10);
constexpr int kVoteShift = 32;
// More members than these would spend their time on retrying and polling one counter.
constexpr int kMostAtOneCounter = 8;
// Each end adds 1 to a pair's counter when it needs the other, and this while it offers to start.
constexpr int64_t kOffer = 4;

// An order of all pairs, the same on every rank. Pairs that differ only in the last field share no
// rank, so they connect side by side: a ring of any size takes three rounds.
std::tuple<int, int, int> turn_of(int one, int other) {
  const int low = std::min(one, other), distance = std::abs(one - other);
  return {distance, low / distance % 2, low};
}

}  // namespace

void StoreBarriers::check_not_cancelled() const {
  if (is_cancelled_) throw dist_error(Code::kUnavailable, "Group '", group_, "' has ended.");
}

void StoreBarriers::poll(const std::function<bool()>& is_done) const {
  for (driver::Timeout pause = std::chrono::microseconds(200);;
       pause = std::min<driver::Timeout>(2 * pause, kLongestPollPause)) {
    check_not_cancelled();
    if (is_done()) return;
    std::this_thread::sleep_for(pause);
  }
}

int64_t StoreBarriers::barrier(const std::string& key, int size, int64_t vote) {
  if (auto* tree = dynamic_cast<driver::GroupBarrier*>(store_.get());
      tree && size > kMostAtOneCounter)
    return tree->barrier(key, vote, [&] { check_not_cancelled(); });
  used_keys_.push_back(key);
  int64_t total = store_->add(key, 1 + (vote << kVoteShift));
  poll([&] {
    return static_cast<int32_t>(total) >= size ||
           static_cast<int32_t>(total = store_->add(key, 0)) >= size;
  });
  return total >> kVoteShift;
}

std::string StoreBarriers::broadcast(const std::string& key, int size, const std::string& text) {
  if (!text.empty()) store_->post(key, text);
  if (size > kMostAtOneCounter) barrier(key + "/posted", size);  // Or all would poll one key.
  std::string found = text;
  poll([&] { return !found.empty() || !(found = store_->read(key)).empty(); });
  return found;
}

int64_t StoreBarriers::last_barrier(const std::string& key, int size, int64_t vote) {
  const int64_t votes = barrier(key, size, vote);
  leave(key, size);
  return votes;
}

// Each member counts a second time, so the last knows that nobody reads these keys any more.
void StoreBarriers::leave(const std::string& key, int size) {
  const std::vector<std::string> keys = std::exchange(used_keys_, {});
  if (keys.empty() || static_cast<int32_t>(store_->add(key, 1)) < 2 * size) return;
  for (const std::string& each : keys) store_->remove(each);
}

// If a peer's lock were held in such a call of another group, each would wait for the other. So all
// take it, or none.
HcclLock StoreBarriers::lock_together(std::timed_mutex& mutex, const std::string& key, int size) {
  for (int attempt = 0;; ++attempt) {
    const std::string vote = concat(key, "/lock/", attempt);
    HcclLock hccl_lock(mutex, std::defer_lock);
    const driver::Timeout limit = driver::steady_now() + kLockAttempt;
    poll([&] { return hccl_lock.try_lock() || driver::steady_now() >= limit; });
    if (barrier(vote, size, hccl_lock.owns_lock()) == size) {
      leave(vote, size);
      return hccl_lock;
    }
    hccl_lock = {};
    // The same pause on all members, and another one than the competing group's.
    const size_t most_milliseconds = 16 << std::min(attempt, 6);
    const size_t pause = std::hash<std::string>()(store_->name() + vote) % most_milliseconds;
    const driver::Timeout next = driver::steady_now() + std::chrono::milliseconds(pause);
    poll([&] { return driver::steady_now() >= next; });
  }
}

void StoreBarriers::pair_up(std::vector<int> peers, const std::function<void(int)>& connect) {
  std::ranges::sort(peers, {}, [&](int peer) { return turn_of(rank_, peer); });
  for (const int peer : peers) store_->add(pair_key(peer), 1);
  while (!peers.empty()) {
    const int peer = choose_peer(peers);
    used_keys_.push_back(pair_key(peer));
    connect(peer);
    std::erase(peers, peer);
  }
}

std::string StoreBarriers::pair_key(int peer) const {
  return concat("pair/", std::min(rank_, peer), "/", std::max(rank_, peer));
}

// A rank's one offer goes to the first of its peers that has come, and two offers that meet bind
// both ends. The first of all such pairs gets both, so no cycle of ranks waits for each other, and
// an absent peer holds up no other pair.
int StoreBarriers::choose_peer(const std::vector<int>& peers) {
  int offered = -1;
  poll([&] {
    for (const int peer : peers) {
      const int64_t total = store_->add(pair_key(peer), 0);
      if (peer == offered) return total >= 2 * kOffer;
      if (total % kOffer < 2) continue;
      // Too late to take it back, if the other end's is there.
      if (offered >= 0 && store_->add(pair_key(offered), -kOffer) >= kOffer) return true;
      offered = peer;
      return store_->add(pair_key(peer), kOffer) >= 2 * kOffer;
    }
    return false;
  });
  return offered;
}

}  // namespace npu::cann
