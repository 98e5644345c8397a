#include "distributed/bootstrap/rendezvous.h"

#include <numeric>

#include "core/runtime/errors.h"
#include "core/runtime/wait.h"
#include "distributed/bootstrap/job_secret.h"
#include "util/running_clock.h"

namespace npu::hccl {
namespace {

constexpr double kRestorePeriod = 0.5;
constexpr double kSecretWarningAfter = 2;

std::string nonce_key(int rank) {
  return concat("greeting/", rank);
}

}  // namespace

Rendezvous::Rendezvous(c10::intrusive_ptr<c10d::Store> store, std::string group_name, int rank,
                       std::vector<int> global_ranks, std::chrono::milliseconds timeout)
    : store_(with_job_secret(std::move(store))->part("hccl")),
      group_name_(std::move(group_name)),
      rank_(rank),
      global_ranks_(std::move(global_ranks)),
      timeout_(timeout) {}

std::vector<std::string> Rendezvous::all_gather(const std::string& mine) {
  token_ = random_token();
  if (size() == 1) return {mine};
  waited_ = 0;
  posted_.clear();
  post(nonce_key(rank_), token_);
  return rank_ == 0 ? gather(mine) : take_part(mine);
}

std::vector<std::string> Rendezvous::gather(const std::string& mine) {
  std::vector<std::string> texts(size()), nonces(size());
  std::vector<int> missing;
  const auto await_each = [&](c10::function_ref<bool(int)> is_done, bool names_them) {
    missing.resize(size() - 1);
    std::iota(missing.begin(), missing.end(), 1);
    const auto all_done = [&] {
      std::erase_if(missing, is_done);
      return missing.empty();
    };
    await(all_done, [&] { return names_them ? missing : std::vector<int>(); });
  };
  const auto has_answered = [&](int rank) {
    if (auto text = store_->look_up(concat(token_, "/", rank))) {
      texts[rank] = std::move(*text);
      withdraw("reply/" + nonces[rank]);
      return true;
    }
    // A nonce that changes was a leftover.
    if (auto nonce = store_->look_up(nonce_key(rank)); nonce && *nonce != nonces[rank]) {
      nonces[rank] = std::move(*nonce);
      post("reply/" + nonces[rank], token_);
    }
    return false;
  };
  await_each(has_answered, /*names_them=*/true);

  texts[0] = mine;
  std::string all;
  for (const std::string& text : texts) all += concat(text.size(), " ", text);
  post(token_ + "/all", all);
  // Rank 0 may host the store, so it stays until the others are done with it.
  const auto has_read = [&](int rank) {
    const std::string key = concat(token_, "/read/", rank);
    if (!store_->look_up(key)) return false;
    store_->deleteKey(key);
    return true;
  };
  await_each(has_read, /*names_them=*/false);
  withdraw_all();
  return texts;
}

std::vector<std::string> Rendezvous::take_part(const std::string& mine) {
  const auto await_key = [&](const std::string& key) {
    std::optional<std::string> value;
    await([&] { return (value = store_->look_up(key)).has_value(); },
          [&] { return ranks_without_nonce(); });
    return *value;
  };
  token_ = await_key("reply/" + token_);
  post(concat(token_, "/", rank_), mine);
  std::istringstream all(await_key(token_ + "/all"));
  withdraw_all();
  store_->set(concat(token_, "/read/", rank_), std::string());

  std::vector<std::string> texts(size());
  for (std::string& text : texts) {
    size_t length = 0;
    if (all >> length && length <= all.view().size()) text.resize(length);
    if (!all.ignore().read(text.data(), static_cast<std::streamsize>(text.size()))) {
      raise(dist_error(Code::kValue, "The ranks of group '", group_name_, "' disagree about its ",
                       "size. Every rank must create it with the same list of ranks."));
    }
  }
  return texts;
}

c10::intrusive_ptr<AuthenticatedStore> Rendezvous::fresh_store() const {
  return store_->part(token_);
}

void Rendezvous::post(const std::string& key, const std::string& text) {
  store_->set(key, posted_[key] = text);
}

void Rendezvous::withdraw(const std::string& key) {
  posted_.erase(key);
  store_->deleteKey(key);
}

void Rendezvous::withdraw_all() {
  for (const auto& [key, text] : std::exchange(posted_, {})) store_->deleteKey(key);
}

std::vector<int> Rendezvous::ranks_without_nonce() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (!store_->check({nonce_key(rank)})) ranks.push_back(rank);
  }
  return ranks;
}

// Empty if there is none. A stranger can cause one, so it must not cut the wait short.
std::string Rendezvous::secret_problem(std::vector<int> missing) const {
  std::erase_if(missing, [&](int rank) { return !store_->is_foreign(nonce_key(rank)); });
  if (missing.empty()) return "";
  for (int& rank : missing) rank = global_ranks_[rank];
  return concat("What the store holds from ", name_ranks(missing), " is not signed with rank ",
                global_ranks_[rank_], "'s secret. Give every rank the same TORCH_NPU_JOB_SECRET.");
}

void Rendezvous::await(c10::function_ref<bool()> done,
                       c10::function_ref<std::vector<int>()> missing) {
  RunningClock clock;
  bool is_done = false;
  double restored_at = waited_;
  poll_until([&] {
    if ((is_done = done())) return true;
    waited_ += clock.advance();
    if (waited_ - restored_at >= kRestorePeriod) {
      restored_at = waited_;
      for (const auto& [key, text] : posted_) {
        if (store_->look_up(key) != text) store_->set(key, text);
      }
      if (!has_warned_ && waited_ >= kSecretWarningAfter) {
        const std::string problem = secret_problem(rank_ == 0 ? missing() : std::vector{0});
        has_warned_ = !problem.empty();
        if (has_warned_) TORCH_WARN("Group '", group_name_, "' cannot form yet. ", problem);
      }
    }
    const bool has_expired = waited_ >= std::chrono::duration<double>(timeout_).count();
    if (observer_) observer_({waited_, has_expired});
    return has_expired;
  });
  if (is_done) return;
  std::vector<int> ranks = missing();
  std::string advice = secret_problem(ranks);
  if (advice.empty())
    advice = "Every rank must call init_process_group and new_group, in the same order.";
  for (int& rank : ranks) rank = global_ranks_[rank];
  raise(dist_error(Code::kTimeout, "Creating group '", group_name_, "' timed out after ",
                   std::chrono::duration<double>(timeout_).count(), " s, waiting for ",
                   ranks.empty() ? "a rank that stopped halfway" : name_ranks(ranks), ". ",
                   advice));
}

}  // namespace npu::hccl
