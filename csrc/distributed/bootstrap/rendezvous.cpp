#include "distributed/bootstrap/rendezvous.h"

#include "core/runtime/errors.h"
#include "core/runtime/wait.h"
#include "distributed/bootstrap/job_secret.h"
#include "distributed/bootstrap/roll_call.h"
#include "util/running_clock.h"

namespace npu::hccl {
namespace {

constexpr double kSecretWarningAfter = 2;

}  // namespace

Rendezvous::Rendezvous(c10::intrusive_ptr<c10d::Store> store, std::string group_name, int rank,
                       std::vector<int> global_ranks, std::chrono::milliseconds timeout)
    : store_(with_job_secret(std::move(store))->part("hccl")),
      group_name_(std::move(group_name)),
      rank_(rank),
      global_ranks_(std::move(global_ranks)),
      timeout_(timeout) {}

TreeExchange::Result Rendezvous::exchange(const std::string& mine,
                                          const TreeExchange::Decide& decide) {
  TreeExchange exchange(store_, rank_, size(), mine, decide);
  RunningClock clock;
  double waited = 0, check_secrets_at = kSecretWarningAfter;
  bool is_done = false;
  wait_until([&](driver::Timeout slice) {
    if ((is_done = exchange.advance(waited, slice))) return true;
    waited += clock.advance();
    if (!has_warned_ && waited >= check_secrets_at) {
      check_secrets_at = 2 * waited;
      warn_of_other_secrets();
    }
    const bool has_expired = waited >= std::chrono::duration<double>(timeout_).count();
    if (observer_) observer_({waited, has_expired});
    return has_expired;
  });
  if (!is_done) raise_timeout(exchange.has_answer());
  token_ = exchange.result().token;
  if (token_.empty()) raise_disagreement();
  return exchange.result();
}

std::vector<std::string> Rendezvous::all_gather(const std::string& mine) {
  const auto tell_all = [](const std::vector<std::string>& texts) -> TreeExchange::Decision {
    return {std::vector(texts.size(), TreeExchange::Answer{"", true}), pack_texts(texts)};
  };
  std::vector<std::string> texts = unpack_texts(exchange(mine, tell_all).common);
  if (std::ssize(texts) != size()) raise_disagreement();
  return texts;
}

c10::intrusive_ptr<AuthenticatedStore> Rendezvous::fresh_store() const {
  return store_->part(token_);
}

// A stranger can cause this, so it must not cut the wait short.
void Rendezvous::warn_of_other_secrets() {
  const std::vector<int> ranks = neighbours_with_other_secret(*store_, rank_, size());
  has_warned_ = !ranks.empty();
  if (has_warned_) TORCH_WARN("Group '", group_name_, "' cannot form yet. ", secret_problem(ranks));
}

std::string Rendezvous::secret_problem(std::vector<int> ranks) const {
  return concat("What the store holds from ", named(std::move(ranks)), " is not signed with rank ",
                global_ranks_[rank_], "'s secret. Give every rank the same TORCH_NPU_JOB_SECRET.");
}

std::string Rendezvous::named(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = global_ranks_[rank];
  return name_ranks(ranks);
}

void Rendezvous::raise_timeout(bool have_all_come) const {
  // A roll call would miss every rank that has passed its answers on.
  const auto [missing, with_other_secret] =
      have_all_come ? Roll() : call_roll(*store_, rank_, size());
  raise(dist_error(Code::kTimeout, "Creating group '", group_name_, "' timed out after ",
                   std::chrono::duration<double>(timeout_).count(), " s, waiting for ",
                   missing.empty() ? "a rank that stopped halfway" : named(missing), ". ",
                   with_other_secret.empty()
                       ? "Every rank must call init_process_group and new_group, in the same order."
                       : secret_problem(with_other_secret)));
}

void Rendezvous::raise_disagreement() const {
  raise(dist_error(Code::kValue, "The ranks of group '", group_name_, "' disagree about its ",
                   "size. Every rank must create it with the same list of ranks."));
}

}  // namespace npu::hccl
