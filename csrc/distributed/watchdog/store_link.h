// How the nodes of a job talk, through its store.
//
// One rank speaks for each node. While all is well it reads one counter, so its traffic does not
// depend on the size of the job. A node with a concern opens an inquiry and becomes the judge: the
// others then post their ranks' states, and only the judge reads them. Incidents go to all.
//
// Threads: a store call can block for ever, so a detached thread makes them. It shares only this
// object with the watchdog, and ends when told to or at the store's first error.
#pragma once

#include <condition_variable>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/diagnosis/snapshot.h"

namespace npu::watchdog {

class StoreLink {
 public:
  // From the watchdog.
  struct Outbox {
    bool is_speaker = false;
    bool has_concern = false;
    bool is_urgent = false;
    std::vector<int> stacks_wanted;
    // This node's, when they are asked for.
    std::optional<std::vector<diagnosis::RankState>> ranks;
    std::vector<diagnosis::Incident> incidents;
  };

  struct NodeView {
    std::vector<diagnosis::RankState> ranks;  // The last known.
    bool has_answered = false;                // In this inquiry.
    double silent = 0;
  };

  // To the watchdog.
  struct Inbox {
    bool is_lost = false;
    uint64_t rounds = 0;  // Stands still while the store does not answer.
    bool is_asked = false;
    bool is_judge = false;
    std::vector<int> stacks_wanted;
    std::shared_ptr<const std::vector<NodeView>> nodes;  // While judging.
    std::vector<diagnosis::Incident> incidents;
  };

  static std::shared_ptr<StoreLink> start(c10::intrusive_ptr<c10d::Store> store, int node,
                                          int nodes, bool is_speaker);

  // Each replaces what the last said, except that no incident is lost.
  void post(Outbox outbox);
  Inbox collect();
  // Posts the node's last states, waiting a moment for that. If the store is about to close with
  // this process, the other nodes are told to let go of it.
  void stop(std::vector<diagnosis::RankState> ranks, bool store_closes);

 private:
  struct Inquiry {
    int id = 0;
    int judge = -1;  // -1 once it is closed.
    int serial = 0;
    std::vector<int> stacks_wanted;
    NPU_FIELDS(id, judge, serial, stacks_wanted)
  };

  StoreLink(int node, int nodes) : node_(node), node_count_(nodes) {}

  void run(c10::intrusive_ptr<c10d::Store> shared);
  void take_turn(const Outbox& outbox, double elapsed, Inbox& inbox);
  void send(const diagnosis::Incident& incident);
  void read_news(Inbox& inbox);
  bool replace_inquiry(const Inquiry& next);
  void post_ranks(const std::vector<diagnosis::RankState>& ranks);
  void fetch_nodes(double elapsed);
  std::string look_up(const std::string& key);

  const int node_;
  const int node_count_;

  std::mutex mutex_;
  std::condition_variable changed_;
  Outbox outbox_;
  Inbox inbox_;
  bool is_stopping_ = false;
  bool store_closes_ = false;
  bool has_stopped_ = false;

  // The thread's own.
  c10::intrusive_ptr<c10d::Store> store_;
  int64_t news_ = 0;
  std::string inquiry_text_, warning_text_;
  Inquiry inquiry_;
  double inquiry_age_ = 0;
  bool is_judge_ = false;
  int posts_ = 0;
  std::vector<NodeView> nodes_;
  std::vector<std::string> node_texts_;
};

}  // namespace npu::watchdog
