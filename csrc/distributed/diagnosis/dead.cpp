// Needed peers that have exited or left. The first failure is the culprit, and later ones its
// victims.
#include <algorithm>

#include "distributed/diagnosis/finding.h"
#include "distributed/diagnosis/wording.h"
#include "driver/text.h"

namespace npu::diagnosis {
namespace {

// A killed rank may have done its part after its last report. Unless the driver confirms that it
// has not, the operation gets this long to show it.
constexpr double kLastReportDoubt = 2;
// A launcher that stops a job signals all its ranks within this time.
constexpr double kSameMoment = 0.5;
// With its connections lost too, a node that is silent for this long has no rank left.
constexpr double kNodeGone = 1;
// Just under the time for which a failed rank waits for a verdict.
constexpr double kUnexplained = 3;

bool is_missed(const Job& job, const RankState& peer, const Wait& wait) {
  if (peer.state == "unknown") {
    return wait.has_failed && !job.has_timed_out() && peer.node_silent >= kNodeGone &&
           job.snapshot.store.state == "ok";
  }
  const Membership* view = job.membership(peer.rank, *wait.group);
  const bool has_left = view != nullptr && view->state == "left";
  if ((!has_left && peer.state != "exited") || job.part(peer.rank, wait) == Part::kCompleted)
    return false;
  return has_left || wait.has_failed || wait.is_joining() || peer.ending == "finished" ||
         std::min(wait.waited, peer.silent) >= kLastReportDoubt;
}

bool has_crashed(const RankState& rank) {
  const bool is_over =
      rank.ending == "exception" || (rank.ending.empty() && rank.state == "exited");
  return is_over && !has_failed_group(rank);
}

// Of several, those that went first. An exception right after a kill is taken to follow from it.
std::set<int> earliest(const Job& job, const std::set<int>& ranks) {
  double first = 0, first_killed = -1;
  for (int number : ranks) {
    const RankState& rank = *job.rank(number);
    first = std::max(first, rank.silent);
    if (rank.ending.empty() && rank.state == "exited")
      first_killed = std::max(first_killed, rank.silent);
  }
  std::set<int> kept = ranks;
  std::erase_if(kept, [&](int number) {
    const RankState& rank = *job.rank(number);
    return rank.silent + kSameMoment < first ||
           (rank.ending == "exception" && rank.silent < first_killed);
  });
  return kept;
}

std::string fate_of(const RankState& rank) {
  if (rank.state == "unknown") return "vanished with the rest of the node";
  if (rank.ending == "exception") return "exited with an exception";
  if (rank.ending == "signal") return "exited on a signal";
  if (rank.ending == "finished" || rank.state != "exited") return "exited or destroyed the group";
  return "exited without a word (killed, out of memory or crashed)";
}

}  // namespace

MaybeFinding find_dead(const Job& job) {
  Finding finding{.kind = "dead", .fatal = true};
  std::set<int> missed, crashed;
  bool survivor_waits = false, is_being_stopped = false;
  for (const Wait& wait : job.waits) {
    bool misses = false;
    for (int peer : wait.peers) {
      if (job.rank(peer) == nullptr || !is_missed(job, *job.rank(peer), wait)) continue;
      missed.insert(peer);
      misses = true;
    }
    if (!misses) continue;
    finding.waits.push_back(&wait);
    for (const Waiter& waiter : wait.waiters) survivor_waits |= waiter.rank->ending.empty();
  }
  for (const RankState& rank : job.snapshot.ranks) {
    if (has_crashed(rank)) crashed.insert(rank.rank);
    is_being_stopped |= rank.ending == "signal";
  }

  std::set<int> causes, signalled;
  for (int rank : missed) {
    if (has_failed_group(*job.rank(rank))) continue;
    (job.rank(rank)->ending == "signal" ? signalled : causes).insert(rank);
  }
  // A launcher stops the survivors of a crash, often before they have needed the rank.
  if (causes.empty() && (is_being_stopped || !missed.empty())) causes = crashed;
  if (causes.empty() && survivor_waits) {
    causes = signalled;
    for (int rank : causes)
      finding.due_in = std::max(finding.due_in, kSameMoment - job.rank(rank)->silent);
  }
  // A group's error usually makes a victim. If nothing else has come to explain it, it was the
  // first.
  if (causes.empty() && survivor_waits && !job.has_timed_out()) {
    const auto stands_long = [](const Membership& group) {
      return group.failed_for >= kUnexplained;
    };
    std::ranges::copy_if(missed, std::inserter(causes, causes.end()), [&](int rank) {
      return std::ranges::any_of(job.rank(rank)->groups, stands_long);
    });
  }
  if (causes.empty()) return std::nullopt;

  finding.culprits = earliest(job, causes);
  for (const RankState& rank : job.snapshot.ranks) {
    const bool is_odd =
        causes.contains(rank.rank) || (rank.state == "running" && rank.silent >= kSilence);
    if (is_odd && !finding.culprits.contains(rank.rank)) finding.suspects.insert(rank.rank);
  }
  finding.cause = fate_of(*job.rank(*finding.culprits.begin()));
  if (!finding.waits.empty())
    finding.cause += " before finishing " + describe(*finding.waits.front());
  return finding;
}

MaybeFinding find_reported_fault(const Job& job) {
  for (const std::string kind : {"device_error", "nonfinite"}) {
    Finding finding{.kind = kind, .fatal = true};
    for (const RankState& rank : job.snapshot.ranks) {
      if (rank.fault == kind) finding.culprits.insert(rank.rank);
    }
    if (finding.culprits.empty()) continue;
    finding.cause = kind == "nonfinite" ? "had NaN in the input of an operation"
                                        : "got an error from the device";
    return finding;
  }
  return std::nullopt;
}

}  // namespace npu::diagnosis
