// Needed peers from which there is no word.
#include <algorithm>
#include <utility>

#include "distributed/diagnosis/finding.h"
#include "distributed/diagnosis/wording.h"
#include "driver/printable.h"
#include "driver/text.h"

namespace npu::diagnosis {
namespace {

// Makes culprits of the peers that `is_quiet` picks and that some wait still needs.
template <typename Predicate>
Finding needed_peers(const Job& job, std::string kind, Predicate is_quiet) {
  Finding finding{.kind = std::move(kind)};
  for (const Wait& wait : job.waits) {
    for (int peer : wait.peers) {
      const RankState* rank = job.rank(peer);
      if (rank == nullptr || !is_quiet(*rank) || job.part(peer, wait) == Part::kCompleted) continue;
      finding.culprits.insert(peer);
      if (finding.waits.empty() || finding.waits.back() != &wait) finding.waits.push_back(&wait);
    }
  }
  return finding;
}

}  // namespace

MaybeFinding find_silent(const Job& job) {
  const auto silence = [](const RankState& rank) {
    return rank.state == "running" ? rank.silent : rank.state == "unknown" ? rank.node_silent : 0;
  };
  for (const bool whole_node : {false, true}) {
    if (whole_node && job.snapshot.store.state != "ok") break;
    Finding finding =
        needed_peers(job, whole_node ? "unreachable" : "frozen", [&](const RankState& rank) {
          return silence(rank) >= kSilence && (rank.state == "unknown") == whole_node;
        });
    // The whole node is silent, whichever of its ranks happen to be needed.
    std::set<int> nodes;
    for (int rank : finding.culprits) nodes.insert(job.rank(rank)->node);
    for (const RankState& rank : job.snapshot.ranks) {
      if (whole_node && rank.state == "unknown" && nodes.contains(rank.node))
        finding.culprits.insert(rank.rank);
    }
    double longest = 0;
    for (int rank : finding.culprits) longest = std::max(longest, silence(*job.rank(rank)));
    if (finding.culprits.empty()) continue;
    const double limit = job.snapshot.heartbeat_limit;
    finding.fatal = job.has_timed_out() || (limit > 0 && longest >= limit);
    if (!finding.fatal)
      finding.due_in = (limit > 0 ? std::min(limit, kWarnAfter) : kWarnAfter) - longest;
    finding.cause = concat(agreeing(finding.culprits, "has", "have"),
                           whole_node ? " not answered for " : " had no heartbeat for ",
                           in_seconds(longest), ", holding up ", describe(*finding.waits.front()));
    return finding;
  }
  return std::nullopt;
}

MaybeFinding find_missing_evidence(const Job& job) {
  const StoreState& store = job.snapshot.store;
  if (store.state == "ok" && !job.snapshot.is_final) return std::nullopt;
  Finding finding = needed_peers(job, "unreachable",
                                 [](const RankState& rank) { return rank.state == "unknown"; });
  if (finding.culprits.empty()) return std::nullopt;
  const Wait& wait = **std::ranges::max_element(finding.waits, {}, &Wait::waited);
  finding.fatal = job.has_timed_out() || std::ranges::any_of(finding.waits, &Wait::has_failed);
  if (store.state == "ok") {
    finding.cause = "left no record, and may be missing from " + describe(wait);
    return finding;
  }

  finding.suspects = std::exchange(finding.culprits, {});
  const bool is_lost = store.state == "lost";
  for (int rank : store.ranks) {
    // A host that has closed its store may have finished. One that hangs is at fault, needed or
    // not.
    const bool hangs = !is_lost && job.rank(rank) != nullptr && job.rank(rank)->state == "unknown";
    if (finding.suspects.erase(rank) > 0 || hangs) finding.culprits.insert(rank);
  }
  if (is_lost && finding.fatal && !job.has_timed_out() && !finding.culprits.empty())
    finding.kind = "dead";
  if (!finding.fatal) {
    // A store may close while the job is healthy. One that hangs is a sign in itself.
    finding.due_in = is_lost ? job.snapshot.stall_limit - wait.waited
                             : kWarnAfter - std::min(store.silent, wait.waited);
  }
  finding.cause =
      concat(finding.culprits.empty() ? "because" : "hosted the job's store:", " the store at ",
             printable(store.address), is_lost ? " has closed" : " does not answer", ", and ",
             describe(wait), " is unfinished");
  return finding;
}

}  // namespace npu::diagnosis
