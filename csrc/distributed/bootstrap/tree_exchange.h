// One rank's part in sending texts up the RankTree to rank 0, and its answers down again. Each rank
// makes a bounded number of requests on average, and their longest chain grows with log(size).
//
// A store outlives groups and restarts, and group names repeat, so any key may be left over from
// before, or be put back by a stranger. So a rank believes only signed keys under a random nonce of
// its own. The one exception is its parent's greeting, which it keeps reading while it waits. Then
// it also restores those of its keys that have changed.
//
// For one thread at a time. The keys of a rank that gives up stay, so that no other misses it.
#pragma once

#include <span>

#include "distributed/bootstrap/key_waiter.h"
#include "distributed/bootstrap/rank_tree.h"

namespace npu::hccl {

class TreeExchange {
 public:
  struct Answer {
    std::string text;
    bool reads_common = false;
  };
  struct Decision {
    std::vector<Answer> answers;  // By rank.
    std::string common;           // Stored once, however many read it.
  };
  // Called on rank 0, with all texts by rank. Without one, all answers are empty.
  using Decide = std::function<Decision(const std::vector<std::string>& texts)>;
  struct Result {
    std::string token;  // Random, and the same on all ranks. Empty if they disagree on the size.
    std::string answer;
    std::string common;
  };

  TreeExchange(c10::intrusive_ptr<AuthenticatedStore> store, int rank, int size,
               std::string mine = "", Decide decide = nullptr);

  // Does what can be done, and waits at most `slice` for other ranks. True once there is a result.
  // `waited` is the caller's count of seconds since the first call.
  bool advance(double waited, KeyWaiter::Seconds slice);
  // Whether all ranks are known to have come.
  bool has_answer() const { return stage_ > Stage::kAnswer; }
  const Result& result() const { return result_; }

 private:
  enum class Stage { kNew, kReports, kParent, kAnswer, kCommon, kDone, kEnded };

  void begin(Stage stage);
  std::vector<std::string> awaited_keys() const;
  bool read_awaited(bool are_there);
  void end_stage(const std::vector<std::string>& values);
  void take_reports(const std::vector<std::string>& reports);
  void report_to(const std::string& parent_nonce);
  void decide();
  void pass_on(const std::vector<std::string>& answers);
  void leave();
  void repair();
  void post(const std::string& key, const std::string& text);
  void withdraw(const std::string& key);

  const c10::intrusive_ptr<AuthenticatedStore> store_;
  const int rank_;
  const RankTree tree_;
  const std::vector<std::vector<int>> levels_;
  const Decide decide_;
  const std::string nonce_ = random_token();
  KeyWaiter waiter_;

  Stage stage_ = Stage::kNew;
  size_t level_ = 0;                        // Of kReports and kDone.
  std::vector<std::string> keys_, values_;  // Awaited, and those of them that have been read.
  std::vector<std::string> texts_;          // From this rank on.
  std::map<int, std::string> nonces_;       // Of the children.
  std::string parent_nonce_;
  bool agrees_on_size_ = true;
  std::map<std::string, std::string> posted_;
  double repaired_at_ = 0;
  Result result_;
};

// A list of texts as one.
std::string pack_texts(std::span<const std::string> texts);
// Stops at what is malformed.
std::vector<std::string> unpack_texts(std::string_view packed);

}  // namespace npu::hccl
