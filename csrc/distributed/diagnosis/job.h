// A snapshot, indexed for the questions that diagnosis asks.
#pragma once

#include <unordered_map>

#include "distributed/diagnosis/snapshot.h"

namespace npu::diagnosis {

// Heartbeats come ten times a second, so this much silence is more than a busy machine.
inline constexpr double kSilence = 1.5;

// How far a rank has come with its part of an operation.
enum class Part { kAbsent, kEnqueued, kStarted, kCompleted };

struct Group {
  const Membership* model;  // Any member's view, for the id and the name.
  std::vector<int> members;
};

struct Waiter {
  const RankState* rank;
  const Queue* queue;
  const Call* call;  // May be null.
};

// An unfinished operation that some ranks wait for.
struct Wait {
  bool is_joining() const { return sequence == 0; }

  const Group* group;
  std::string kind;  // Of the waiters' queue.
  int owner;         // For a transfer, the waiter; otherwise -1.
  int64_t sequence;
  std::vector<int> peers{};  // Who else takes part. For a collective, all members.
  std::vector<Waiter> waiters{};
  double waited = 0;  // The longest.
  bool has_failed = false;
  bool has_timed_out = false;
};

class Job {
 public:
  explicit Job(const Snapshot& snapshot);

  const RankState* rank(int number) const;
  const Membership* membership(int rank, const Group& group) const;
  // The queue in which a peer does its part of a wait.
  const Queue* queue(int peer, const Wait& wait) const;
  Part part(int peer, const Wait& wait) const;
  // Whether time is up for some operation, so that a verdict must end the job.
  bool has_timed_out() const;

  const Snapshot& snapshot;
  std::map<std::string, Group> groups;
  std::vector<Wait> waits;
  bool spans_nodes = false;

 private:
  std::unordered_map<int, const RankState*> ranks_;
};

const Call* find_call(const Queue* queue, int64_t sequence);
// Whether one of the rank's groups has failed, which makes its exit a consequence.
bool has_failed_group(const RankState& rank);

}  // namespace npu::diagnosis
