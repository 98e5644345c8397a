// Ranks that disagree about an operation. The minority is at fault, and a tie names both sides.
#include <algorithm>

#include "distributed/diagnosis/finding.h"
#include "distributed/diagnosis/wording.h"
#include "driver/text.h"

namespace npu::diagnosis {
namespace {

struct Vote {
  int rank;
  size_t seat;  // Its rank in the group.
  const Call* call;
};

std::vector<std::string> list_calls(const std::vector<Vote>& votes) {
  std::map<std::string, std::set<int>> callers;
  for (const Vote& vote : votes) callers[describe_with_site(*vote.call)].insert(vote.rank);
  std::vector<std::string> lines;
  for (const auto& [call, ranks] : callers) lines.push_back(name_ranks(ranks) + " called " + call);
  return lines;
}

std::set<int> outvoted(const std::vector<Vote>& votes) {
  const bool uneven =
      std::ranges::any_of(votes, [](const Vote& vote) { return vote.call->count < 0; });
  using Signature = std::tuple<std::string_view, std::string_view, std::string_view, int, int64_t>;
  std::map<Signature, std::vector<int>> sides;
  for (const auto& [rank, seat, call] : votes) {
    sides[{call->op, call->dtype, call->reduction, call->root, uneven ? -1 : call->count}]
        .push_back(rank);
  }
  size_t largest = 0, largest_sides = 0;
  for (const auto& [signature, ranks] : sides) largest = std::max(largest, ranks.size());
  for (const auto& [signature, ranks] : sides) largest_sides += ranks.size() == largest;
  std::set<int> culprits;
  for (const auto& [signature, ranks] : sides) {
    if (ranks.size() < largest || largest_sides > 1) culprits.insert(ranks.begin(), ranks.end());
  }
  return culprits;
}

// -1 if the call does not say.
int64_t count_for(const Call& call, const std::vector<int64_t>& counts, size_t seat) {
  if (call.count >= 0) return call.count;
  return counts.size() == 1 ? counts.front() : seat < counts.size() ? counts[seat] : -1;
}

// Those with the most disputes about uneven counts.
std::set<int> most_disputed(const std::vector<Vote>& votes, std::vector<std::string>& notes) {
  if (std::ranges::all_of(votes, [](const Vote& vote) { return vote.call->count >= 0; })) return {};
  std::map<int, int> disputes;
  int most = 0;
  for (const Vote& from : votes) {
    if (from.call->count < 0 && from.call->sends.empty()) continue;
    for (const Vote& to : votes) {
      const int64_t sent = count_for(*from.call, from.call->sends, to.seat);
      const int64_t expected = count_for(*to.call, to.call->expects, from.seat);
      if (sent == expected || sent < 0 || expected < 0) continue;
      most = std::max({most, ++disputes[from.rank], ++disputes[to.rank]});
      if (notes.size() >= 4) continue;
      notes.push_back(concat("rank ", from.rank, " sends ", sent, " elements to rank ", to.rank,
                             ", which expects ", expected));
    }
  }
  std::set<int> culprits;
  for (const auto& [rank, count] : disputes) {
    if (count == most) culprits.insert(rank);
  }
  return culprits;
}

MaybeFinding compare_collective(const Job& job, const Wait& wait) {
  std::vector<Vote> votes;
  bool is_open = false;
  for (size_t seat = 0; seat < wait.peers.size(); ++seat) {
    const int rank = wait.peers[seat];
    if (const Call* call = find_call(job.queue(rank, wait), wait.sequence)) {
      votes.push_back({rank, seat, call});
    } else {
      is_open |= job.rank(rank) != nullptr && job.rank(rank)->state != "exited";
    }
  }
  Finding finding{.kind = "mismatch", .fatal = true, .culprits = outvoted(votes)};
  if (finding.culprits.empty()) finding.culprits = most_disputed(votes, finding.notes);
  if (finding.culprits.empty()) return std::nullopt;

  if (is_open && !job.snapshot.is_final) {
    // The disagreement has stood at least as long as the vote of the first to differ.
    const Vote& first =
        *std::ranges::max_element(votes, {}, [](const Vote& v) { return v.call->age; });
    double age = 0;
    for (const Vote& vote : votes) {
      const bool differs = first.call->count < 0 || describe(*vote.call) != describe(*first.call);
      if (vote.rank != first.rank && differs) age = std::max(age, vote.call->age);
    }
    finding.due_in = (job.spans_nodes ? 2 : 0.5) - age;
  }
  finding.cause = concat(
      finding.culprits.size() == votes.size()
          ? "disagree"
          : agreeing(finding.culprits, "disagrees with the others", "disagree with the others"),
      " about ", describe(wait));
  const std::vector<std::string> calls = list_calls(votes);
  finding.notes.insert(finding.notes.begin(), calls.begin(), calls.end());
  return finding;
}

MaybeFinding compare_transfer(const Job& job, const Wait& wait) {
  const int peer = wait.peers.front();
  const Call* ours = wait.waiters.front().call;
  const Call* theirs = find_call(job.queue(peer, wait), wait.sequence);
  if (!ours || !theirs ||
      std::tie(ours->count, ours->dtype, ours->tag) ==
          std::tie(theirs->count, theirs->dtype, theirs->tag)) {
    return std::nullopt;
  }
  return Finding{.kind = "mismatch",
                 .fatal = true,
                 .culprits = {wait.owner, peer},
                 .cause = concat("disagree about rank ", wait.owner, "'s ", describe(wait)),
                 .notes = list_calls({{wait.owner, 0, ours}, {peer, 0, theirs}})};
}

MaybeFinding compare(const Job& job, const Wait& wait) {
  return wait.owner < 0 ? compare_collective(job, wait) : compare_transfer(job, wait);
}

// The operations that the waiters have enqueued behind the one that they wait for.
std::map<int64_t, Wait> queued_behind(const Wait& wait) {
  std::map<int64_t, Wait> later;
  for (const Waiter& waiter : wait.waiters) {
    for (const Call& call : waiter.queue->calls) {
      if (call.sequence <= wait.sequence) continue;
      if (!later.contains(call.sequence))
        later[call.sequence] = {wait.group, wait.kind, wait.owner, call.sequence, wait.peers};
      later[call.sequence].waiters.push_back({waiter.rank, waiter.queue, &call});
    }
  }
  return later;
}

}  // namespace

MaybeFinding find_mismatch(const Job& job) {
  for (const Wait& wait : job.waits) {
    if (wait.is_joining()) continue;
    if (auto found = compare(job, wait)) return found;
  }
  // A card may refuse a call as it is enqueued, which also ends the sound ones ahead of it.
  // After a timeout, the operation that did not end comes first.
  for (const RankState& rank : job.snapshot.ranks) {
    if (std::ranges::count(rank.groups, "timeout", &Membership::failure) > 0) return std::nullopt;
  }
  for (const Wait& wait : job.waits) {
    if (wait.is_joining() || !wait.has_failed) continue;
    for (const auto& [sequence, later] : queued_behind(wait)) {
      if (auto found = compare(job, later)) return found;
    }
  }
  return std::nullopt;
}

}  // namespace npu::diagnosis
