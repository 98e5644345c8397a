#include "distributed/bootstrap/roll_call.h"

#include "core/runtime/wait.h"
#include "distributed/bootstrap/exchange_keys.h"
#include "distributed/bootstrap/rank_tree.h"

namespace npu::hccl {
namespace {

int64_t wall_milliseconds() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(now).count();
}

// Long enough for a call that visits every rank, unless the store is slow.
double roll_milliseconds(int size) {
  return size / 2.0;
}

// Adds those that `rank` waits for. False if the answers are already on their way down.
bool find_missing(const AuthenticatedStore& store, RankTree tree, int rank,
                  std::vector<int>& missing, bool has_parent_come,
                  c10::function_ref<void()> renew_claim) {
  using namespace exchange_keys;
  renew_claim();
  const std::string nonce = read(store, greeting(rank));
  if (!nonce.empty() && !read(store, answer(nonce)).empty()) return false;
  const size_t before = missing.size();
  if (nonce.empty()) missing.push_back(rank);
  for (const std::vector<int>& level : tree.levels(rank)) {
    for (const int child : level) {
      if (!nonce.empty() && !read(store, report(nonce, child)).empty()) continue;
      if (!find_missing(store, tree, child, missing, !nonce.empty(), renew_claim)) return false;
    }
  }
  // Nothing keeps it from going on, so it has stopped or its greeting is a leftover.
  if (missing.size() == before && has_parent_come) missing.push_back(rank);
  return true;
}

Roll call_roll_alone(AuthenticatedStore& store, int size) {
  constexpr size_t kMostSecretsChecked = 16;
  constexpr double kShortestRenewal = 20;
  int64_t claimed_at = wall_milliseconds();
  const auto renew_claim = [&] {
    if (wall_milliseconds() - claimed_at > std::max(roll_milliseconds(size) / 3, kShortestRenewal))
      store.set(exchange_keys::kRoll, concat(claimed_at = wall_milliseconds()));
  };
  Roll roll;
  if (!find_missing(store, {size}, 0, roll.missing, /*has_parent_come=*/true, renew_claim))
    return {};
  for (size_t i = 0; i < std::min(roll.missing.size(), kMostSecretsChecked); ++i) {
    if (store.is_foreign(exchange_keys::greeting(roll.missing[i])))
      roll.with_other_secret.push_back(roll.missing[i]);
  }
  return roll;
}

// A shared roll is its time, and once it is finished each list with a -1 behind it.
std::string roll_as_text(const Roll& roll) {
  std::string text = concat(wall_milliseconds());
  for (const std::vector<int>* ranks : {&roll.missing, &roll.with_other_secret}) {
    for (const int rank : *ranks) text += ' ' + std::to_string(rank);
    text += " -1";
  }
  return text;
}

std::optional<Roll> roll_from_text(const std::string& text, int size) {
  std::istringstream fields(text);
  int64_t number = 0;
  fields >> number;
  Roll roll;
  for (std::vector<int>* ranks : {&roll.missing, &roll.with_other_secret}) {
    while (fields >> number && number >= 0 && number < size)
      ranks->push_back(static_cast<int>(number));
  }
  return fields ? std::optional(roll) : std::nullopt;
}

// A node whose clock is off only calls by itself.
bool is_recent_roll(const std::string& text, int size) {
  return std::abs(std::strtod(text.c_str(), nullptr) - wall_milliseconds()) <
         roll_milliseconds(size);
}

}  // namespace

Roll call_roll(AuthenticatedStore& store, int rank, int size) {
  using Value = AuthenticatedStore::Value;
  constexpr int kMostLooks = 80;
  int looks = 0;
  std::optional<Roll> roll;
  auto next_look = std::chrono::steady_clock::time_point();
  poll_until([&] {
    const auto now = std::chrono::steady_clock::now();
    if (now < next_look) return false;
    next_look = now + std::chrono::microseconds(50) * size * std::min(++looks, 5);
    bool is_caller = false;
    const Value shared = store.update(exchange_keys::kRoll, [&](const Value& old) {
      is_caller = !old || !is_recent_roll(*old, size);
      return is_caller ? Value(concat(wall_milliseconds())) : std::nullopt;
    });
    return is_caller || (roll = roll_from_text(*shared, size)) || looks == kMostLooks;
  });
  if (!roll) store.set(exchange_keys::kRoll, roll_as_text(*(roll = call_roll_alone(store, size))));
  std::erase(roll->missing, rank);
  return *roll;
}

std::vector<int> neighbours_with_other_secret(const AuthenticatedStore& store, int rank, int size) {
  std::vector<int> ranks;
  if (rank != 0) ranks.push_back(RankTree::parent(rank));
  for (const std::vector<int>& level : RankTree{size}.levels(rank))
    ranks.insert(ranks.end(), level.begin(), level.end());
  std::erase_if(ranks, [&](int each) { return !store.is_foreign(exchange_keys::greeting(each)); });
  return ranks;
}

}  // namespace npu::hccl
