// A rank that keeps its group waiting. All ranks leave a collective together, so the one that spent
// least time in it came last, and no clocks are compared.
#include "distributed/diagnosis/straggler.h"

#include <algorithm>
#include <utility>

#include "distributed/diagnosis/finding.h"
#include "distributed/diagnosis/wording.h"
#include "driver/printable.h"
#include "driver/text.h"

namespace npu::diagnosis {
namespace {

// A step is a collective that follows real work. A straggler is late in most of the latest steps,
// so a checkpoint now and then does not make one.
constexpr int kSteps = 16;
constexpr int kLateSteps = 14;
constexpr int kRealWorkUs = 2000;
// Late means that even the last but one waited this share of the latecomer's work. Working twice
// as long as the others gives 0.5.
constexpr double kLateShare = 0.3;

MaybeFinding find_in_group(const Job& job, const Group& group) {
  std::vector<const Membership*> views;
  int64_t last = INT64_MAX, first = 1;
  for (int member : group.members) {
    const Membership* view = job.membership(member, group);
    if (!view || view->queues.empty() || view->work_us.size() != view->wait_us.size())
      return std::nullopt;
    views.push_back(view);
    last = std::min(last, view->queues.front().completed);
    first = std::max(first, view->queues.front().completed - std::ssize(view->work_us) + 1);
  }
  if (views.size() < 2) return std::nullopt;

  std::map<size_t, std::pair<int, double>> lateness;  // By seat: steps, and microseconds lost.
  int steps = 0;
  std::vector<int> work(views.size()), waits(views.size());
  for (int64_t sequence = last; sequence >= first && steps < kSteps; --sequence) {
    for (size_t seat = 0; seat < views.size(); ++seat) {
      const Membership& view = *views[seat];
      const size_t index = view.work_us.size() - 1 - (view.queues.front().completed - sequence);
      work[seat] = view.work_us[index];
      waits[seat] = std::max(view.wait_us[index], 0);
    }
    if (std::ranges::max(work) < kRealWorkUs) continue;
    ++steps;
    const size_t seat = std::ranges::min_element(waits) - waits.begin();
    const int own_wait = std::exchange(waits[seat], INT32_MAX),
              own_work = std::exchange(work[seat], 0);
    const int margin = std::ranges::min(waits) - own_wait;
    // One that is late without having worked longer was kept waiting elsewhere.
    const double least = kLateShare * own_work;
    if (margin >= least && own_work >= kRealWorkUs && own_work - least >= std::ranges::max(work)) {
      ++lateness[seat].first;
      lateness[seat].second += margin;
    }
  }
  for (const auto& [seat, late] : lateness) {
    const RankState& rank = *job.rank(group.members[seat]);
    // The stages of a pipeline differ, and wait for each other, by design.
    const bool is_stage = std::ranges::any_of(rank.groups, [](const Membership& view) {
      return std::ranges::any_of(
          view.queues, [](const Queue& q) { return q.peer >= 0 && q.enqueued >= kLateSteps; });
    });
    if (late.first < kLateSteps || is_stage) continue;
    return Finding{
        .kind = "straggler",
        .culprits = {rank.rank},
        .cause = concat("came last to ", late.first, " of the latest ", steps, " steps of group '",
                        printable(group.model->name), "', by ",
                        static_cast<int>(late.second / late.first / 1000), " ms on average")};
  }
  return std::nullopt;
}

}  // namespace

MaybeFinding find_straggler(const Job& job) {
  for (const auto& [id, group] : job.groups) {
    if (auto found = find_in_group(job, group)) return found;
  }
  return std::nullopt;
}

bool is_kept_waiting(const Membership& group) {
  int steps = 0, kept = 0;
  for (size_t i = group.work_us.size(); i-- > 0 && steps < kSteps;) {
    const double whole = static_cast<double>(group.work_us[i]) + group.wait_us[i];
    if (whole < kRealWorkUs) continue;
    ++steps;
    kept += group.wait_us[i] >= kLateShare * whole;
  }
  return kept >= kLateSteps;
}

}  // namespace npu::diagnosis
