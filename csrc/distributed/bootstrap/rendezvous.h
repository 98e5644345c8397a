// How the members of a new group find each other through the job's store.
//
// A store outlives groups and restarts, and group names repeat, so any key may be left over from
// before, or be put back by a stranger. Only signed keys under a random token count, and a rank
// learns the token in answer to a random nonce of its own. Rank 0 gathers, so traffic grows with
// the ranks and not with their square. A waiting rank restores those of its keys that have changed.
#pragma once

#include "distributed/bootstrap/authenticated_store.h"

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

  // Every member's text, by rank. Blocks until all have called it, or throws naming who has not.
  std::vector<std::string> all_gather(const std::string& mine);
  // A part of the store that holds nothing from before the last all_gather.
  c10::intrusive_ptr<AuthenticatedStore> fresh_store() const;
  const std::string& token() const { return token_; }
  void set_observer(Observer observer) { observer_ = std::move(observer); }

 private:
  std::vector<std::string> gather(const std::string& mine);
  std::vector<std::string> take_part(const std::string& mine);
  void post(const std::string& key, const std::string& text);
  void withdraw(const std::string& key);
  void withdraw_all();
  std::vector<int> ranks_without_nonce() const;
  std::string secret_problem(std::vector<int> missing) const;
  void await(c10::function_ref<bool()> done, c10::function_ref<std::vector<int>()> missing);

  int size() const { return static_cast<int>(global_ranks_.size()); }

  const c10::intrusive_ptr<AuthenticatedStore> store_;
  const std::string group_name_;
  const int rank_;
  const std::vector<int> global_ranks_;
  const std::chrono::milliseconds timeout_;
  Observer observer_;
  double waited_ = 0;
  bool has_warned_ = false;
  std::string token_;
  std::map<std::string, std::string> posted_;
};

}  // namespace npu::hccl
