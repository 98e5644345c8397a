#include "distributed/diagnosis/job.h"

#include <algorithm>

namespace npu::diagnosis {
namespace {

// What a frozen or killed rank last said about waiting is out of date.
bool speaks(const RankState& rank, const Membership& group) {
  if (!group.failure.empty()) return true;
  return rank.state == "running" && rank.silent < kSilence && group.state != "left";
}

bool is_waiting(const Membership& group, const Queue& queue) {
  const bool is_open = queue.enqueued > queue.completed;
  if (queue.kind != "collective") return is_open && queue.awaited;
  return is_open || group.state == "joining";
}

}  // namespace

Job::Job(const Snapshot& snapshot) : snapshot(snapshot) {
  std::map<std::tuple<const Group*, std::string, int, int, int64_t>, size_t> known;
  for (const RankState& rank : snapshot.ranks) {
    if (!ranks_.emplace(rank.rank, &rank).second) continue;
    spans_nodes |= rank.node != snapshot.ranks.front().node;
    for (const Membership& view : rank.groups) {
      const auto [entry, is_new] = groups.try_emplace(view.id, Group{&view, {}});
      Group& group = entry->second;
      if (is_new) group.members = unpack_ranks(view.members);
      if (!speaks(rank, view)) continue;
      const bool any_waits = std::ranges::any_of(
          view.queues, [&](const Queue& queue) { return is_waiting(view, queue); });
      for (const Queue& queue : view.queues) {
        const bool is_collective = queue.kind == "collective";
        // A call that found its group failed has not been enqueued.
        const bool was_refused = is_collective && !any_waits && view.failure == "error";
        if (!is_waiting(view, queue) && !was_refused) continue;
        const int64_t sequence = view.state == "joining" ? 0 : queue.completed + 1;
        const int owner = is_collective ? -1 : rank.rank;
        const auto [place, is_first] =
            known.try_emplace({&group, queue.kind, owner, queue.peer, sequence}, waits.size());
        if (is_first) {
          waits.push_back({&group, queue.kind, owner, sequence,
                           is_collective ? group.members : std::vector{queue.peer}});
        }
        Wait& wait = waits[place->second];
        wait.waiters.push_back({&rank, &queue, find_call(&queue, sequence)});
        wait.waited = std::max(wait.waited, queue.waited);
        wait.has_failed |= !view.failure.empty();
        wait.has_timed_out |= view.failure == "timeout" || snapshot.is_final;
      }
    }
  }
}

const RankState* Job::rank(int number) const {
  const auto found = ranks_.find(number);
  return found == ranks_.end() ? nullptr : found->second;
}

const Membership* Job::membership(int number, const Group& group) const {
  const RankState* state = rank(number);
  if (state == nullptr) return nullptr;
  const auto found = std::ranges::find(state->groups, group.model->id, &Membership::id);
  return found == state->groups.end() ? nullptr : &*found;
}

const Queue* Job::queue(int peer, const Wait& wait) const {
  const Membership* view = membership(peer, *wait.group);
  if (view == nullptr) return nullptr;
  const std::string_view kind = wait.kind == "send"   ? "recv"
                                : wait.kind == "recv" ? "send"
                                                      : "collective";
  const auto found = std::ranges::find_if(view->queues, [&](const Queue& each) {
    return each.kind == kind && each.peer == wait.owner;
  });
  return found == view->queues.end() ? nullptr : &*found;
}

Part Job::part(int peer, const Wait& wait) const {
  const Queue* theirs = queue(peer, wait);
  if (theirs == nullptr) return Part::kAbsent;
  if (wait.is_joining()) {
    return membership(peer, *wait.group)->state == "joining" ? Part::kStarted : Part::kCompleted;
  }
  if (theirs->completed >= wait.sequence) return Part::kCompleted;
  if (theirs->started >= wait.sequence) return Part::kStarted;
  return theirs->enqueued >= wait.sequence ? Part::kEnqueued : Part::kAbsent;
}

bool Job::has_timed_out() const {
  return std::ranges::any_of(waits, &Wait::has_timed_out);
}

const Call* find_call(const Queue* queue, int64_t sequence) {
  if (queue == nullptr) return nullptr;
  const auto found = std::ranges::find(queue->calls, sequence, &Call::sequence);
  return found == queue->calls.end() ? nullptr : &*found;
}

bool has_failed_group(const RankState& rank) {
  return std::ranges::any_of(rank.groups,
                             [](const Membership& group) { return !group.failure.empty(); });
}

}  // namespace npu::diagnosis
