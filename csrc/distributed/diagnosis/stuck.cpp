// Follows waits, across groups, to the ranks that wait for nobody, or around a cycle.
#include <algorithm>

#include "distributed/diagnosis/finding.h"
#include "distributed/diagnosis/wording.h"
#include "driver/text.h"

namespace npu::diagnosis {
namespace {

// After a timeout, every rank gets this long to report where it stands.
constexpr double kReportTime = 0.15;

// Ranks point to the operations that they wait for, and those to the ranks that they lack. Going
// through operations keeps the edges linear in the ranks.
class WaitGraph {
 public:
  explicit WaitGraph(const Job& job) : job_(job) {
    for (const Wait& wait : job.waits) {
      for (const Waiter& waiter : wait.waiters) {
        // One that has not started is itself behind another wait of its rank.
        if (wait.is_joining() || waiter.queue->started >= wait.sequence) {
          running_[waiter.rank->rank].emplace_back(&wait, waiter.queue->awaited);
        }
      }
    }
  }

  void follow(const Wait& start) {
    std::vector<const Wait*> stack{&start};
    while (!stack.empty()) {
      const Wait* wait = stack.back();
      stack.pop_back();
      if (!lacks_.try_emplace(wait).second) continue;
      reached.push_back(wait);
      for (int peer : wait->peers) {
        const Part part = job_.part(peer, *wait);
        const RankState* rank = job_.rank(peer);
        if (rank != nullptr && rank->state == "unknown") {
          meets_unknown = true;
        } else if (part < Part::kStarted) {
          lacks_[wait].push_back(peer);
          const std::vector<const Wait*>& next = held_by(peer, part);
          stack.insert(stack.end(), next.begin(), next.end());
          if (next.empty()) roots.emplace(peer, wait);
        }
      }
    }
  }

  // What is left after removing, again and again, whatever nothing points to or points to nothing.
  std::set<int> cycle() const {
    std::set<int> ranks;
    for (const auto& [rank, waits] : held_) ranks.insert(rank);
    for (size_t before = 0; before != ranks.size();) {
      before = ranks.size();
      std::set<const Wait*> awaited, onward;
      std::set<int> lacked;
      for (int rank : ranks) awaited.insert(held_.at(rank).begin(), held_.at(rank).end());
      for (const Wait* wait : awaited) {
        for (int peer : lacks_.at(wait)) {
          if (!ranks.contains(peer)) continue;
          lacked.insert(peer);
          onward.insert(wait);
        }
      }
      std::erase_if(ranks, [&](int rank) {
        return !lacked.contains(rank) || std::ranges::none_of(held_.at(rank), [&](const Wait* w) {
          return onward.contains(w);
        });
      });
    }
    return ranks;
  }

  const std::vector<const Wait*>& holding(int rank) const { return held_.at(rank); }

  std::vector<const Wait*> reached;
  std::map<int, const Wait*> roots;  // Each with an operation that lacks it.
  bool meets_unknown = false;

 private:
  // A call that is missing is held up only if the rank's thread is; one that is enqueued, by
  // whatever runs on the rank's streams.
  const std::vector<const Wait*>& held_by(int number, Part part) {
    std::vector<const Wait*>& waits = held_[number];
    const RankState* rank = job_.rank(number);
    if (!waits.empty() || rank == nullptr) return waits;
    const bool is_blocked = rank->blocked || has_failed_wait(number);
    for (const auto& [wait, is_awaited] : running_[number]) {
      if (part == Part::kEnqueued || (is_blocked && is_awaited)) waits.push_back(wait);
    }
    return waits;
  }

  bool has_failed_wait(int rank) {
    return std::ranges::any_of(running_[rank],
                               [](const auto& each) { return each.first->has_failed; });
  }

  const Job& job_;
  std::unordered_map<int, std::vector<std::pair<const Wait*, bool>>> running_;
  std::unordered_map<int, std::vector<const Wait*>> held_;
  std::unordered_map<const Wait*, std::vector<int>> lacks_;
};

bool waits_in_another_backend(const RankState& rank) {
  const std::string_view stack = rank.stack;
  const size_t innermost = stack.find("File ");
  return innermost != stack.npos && !rank.blocked &&
         stack.substr(innermost, stack.find('\n', innermost) - innermost)
                 .find("/distributed_c10d.py") != stack.npos;
}

// A rank that waits where this job cannot follow may be a victim, and is only a suspect.
void sort_out_roots(const Job& job, const WaitGraph& graph, Finding& finding) {
  for (const auto& [number, wait] : graph.roots) {
    const RankState* rank = job.rank(number);
    const bool is_doubtful =
        rank != nullptr && (rank->waits_elsewhere || waits_in_another_backend(*rank));
    (is_doubtful ? finding.suspects : finding.culprits).insert(number);
  }
  // With nobody else missing, whom it waits for is among those who wait for it.
  if (!finding.culprits.empty()) return;
  for (int number : std::set(finding.suspects)) {
    if (!job.rank(number)->waits_elsewhere)
      finding.culprits.insert(finding.suspects.extract(number));
  }
}

// How long a verdict after a timeout should still wait for its evidence.
double evidence_due_in(const Job& job, const Finding& finding) {
  if (job.snapshot.is_final) return 0;
  double failed_for = 0, due_in = 0;
  for (const RankState& rank : job.snapshot.ranks) {
    for (const Membership& group : rank.groups) failed_for = std::max(failed_for, group.failed_for);
    // It may turn out to be frozen.
    const bool is_named =
        finding.culprits.contains(rank.rank) || finding.suspects.contains(rank.rank);
    if (is_named && rank.state == "running" && rank.silent > 3 * kReportTime) {
      due_in = std::max(due_in, kSilence - rank.silent);
    }
  }
  return std::max(due_in, kReportTime - failed_for);
}

}  // namespace

MaybeFinding find_stuck(const Job& job) {
  if (job.waits.empty()) return std::nullopt;
  const bool timed_out = job.has_timed_out();
  const Wait& longest = *std::ranges::max_element(
      job.waits, {}, [](const Wait& wait) { return std::pair(wait.has_timed_out, wait.waited); });
  WaitGraph graph(job);
  graph.follow(longest);
  for (const Wait& wait : job.waits) {
    const bool is_due = wait.waited >= std::min(longest.waited - 1, job.snapshot.stall_limit);
    if (timed_out ? wait.has_timed_out : is_due) graph.follow(wait);
  }

  Finding finding{.kind = "stalled", .fatal = timed_out, .waits = graph.reached};
  finding.due_in = job.snapshot.stall_limit - longest.waited;
  const std::string how_long =
      longest.waited <= 0
          ? ""
          : (timed_out ? ", which timed out after " : " for ") + in_seconds(longest.waited);
  if (!graph.roots.empty()) {
    sort_out_roots(job, graph, finding);
    const std::set<int>& absent = finding.culprits.empty() ? finding.suspects : finding.culprits;
    const Wait& lacking = *graph.roots.at(*absent.begin());
    finding.cause = concat(
        finding.culprits.empty() ? "because " + name_ranks(absent) + ", waiting elsewhere, " : "",
        agreeing(absent, "has", "have"), lacking.is_joining() ? " not joined " : " not reached ",
        lacking.owner < 0 ? "" : concat("the other end of rank ", lacking.owner, "'s "),
        describe(lacking), how_long);
  } else if (finding.culprits = graph.cycle(); !finding.culprits.empty()) {
    finding.kind = "deadlock";
    double youngest = longest.waited;
    for (int rank : finding.culprits) {
      youngest = std::min(
          youngest, (*std::ranges::max_element(graph.holding(rank), {}, &Wait::waited))->waited);
    }
    finding.due_in = kWarnAfter - youngest;
    finding.cause = concat("wait for each other", timed_out ? ", and timed out" : "");
  } else if (graph.meets_unknown) {
    return std::nullopt;
  } else {
    finding.kind = "hung";
    // The last operation reached is the one that all its ranks have started.
    const Wait& wait = *graph.reached.back();
    for (int peer : wait.peers) {
      if (job.part(peer, wait) < Part::kCompleted) finding.suspects.insert(peer);
      // The others may have waited long for a rank that has only just come.
      if (const Call* call = find_call(job.queue(peer, wait), wait.sequence)) {
        finding.due_in = std::max(finding.due_in, job.snapshot.stall_limit - call->age);
      }
    }
    if (wait.owner >= 0) finding.suspects.insert(wait.owner);
    finding.cause =
        concat("because every rank has started ", describe(wait), " and it does not end");
  }
  if (timed_out) finding.due_in = evidence_due_in(job, finding);
  return finding;
}

}  // namespace npu::diagnosis
