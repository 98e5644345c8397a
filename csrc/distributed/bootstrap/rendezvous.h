// How the members of a new group find each other through the job's store: a TreeExchange with a
// deadline, and errors that name ranks.
#pragma once

#include "distributed/bootstrap/tree_exchange.h"

namespace npu::hccl {

class Rendezvous {
 public:
  struct Progress {
    double waited;
    bool has_expired;
  };
  // Told again and again while a rank waits, and last before the timeout is thrown. It may throw.
  using Observer = std::function<void(const Progress&)>;

  Rendezvous(c10::intrusive_ptr<c10d::Store> store, std::string group_name, int rank,
             std::vector<int> global_ranks, std::chrono::milliseconds timeout);

  // These block until all members have called the same one, or throw naming who has not.
  void meet() { exchange("", nullptr); }
  TreeExchange::Result exchange(const std::string& mine, const TreeExchange::Decide& decide);
  // Every member's text, by rank. The bytes grow with the square of the members.
  std::vector<std::string> all_gather(const std::string& mine);

  // A part of the store that holds nothing from before the last of those calls.
  c10::intrusive_ptr<AuthenticatedStore> fresh_store() const;
  const std::string& token() const { return token_; }
  void set_observer(Observer observer) { observer_ = std::move(observer); }

 private:
  void warn_of_other_secrets();
  std::string secret_problem(std::vector<int> ranks) const;
  std::string named(std::vector<int> ranks) const;
  [[noreturn]] void raise_timeout(bool have_all_come) const;
  [[noreturn]] void raise_disagreement() const;

  int size() const { return static_cast<int>(global_ranks_.size()); }

  const c10::intrusive_ptr<AuthenticatedStore> store_;
  const std::string group_name_;
  const int rank_;
  const std::vector<int> global_ranks_;
  const std::chrono::milliseconds timeout_;
  Observer observer_;
  bool has_warned_ = false;
  std::string token_;
};

}  // namespace npu::hccl
