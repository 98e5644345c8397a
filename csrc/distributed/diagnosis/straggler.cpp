// A rank that keeps its group waiting. All ranks leave a collective together, so the one that spent
// least time in it came last, and no clocks are compared.
#include "distributed/diagnosis/straggler.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "distributed/diagnosis/finding.h"
#include "distributed/diagnosis/wording.h"
#include "driver/printable.h"
#include "driver/text.h"

namespace npu::diagnosis {
namespace {

// The latest blocks are judged in windows of these lengths.
constexpr int64_t kWindows[] = {16, 24, 32, 48, 64};
// A straggler is late again and again, so a checkpoint now and then does not make one.
constexpr int kLateBlocks = 14;
constexpr int64_t kLeastMarginUs = 500;
constexpr int64_t kLeastLossUs = 200'000;
// Even the last but one must have waited this share of the straggler's work. Working twice as long
// as the others gives 0.5.
constexpr double kLateShare = 0.3;
constexpr double kLeastIdleSeconds = 3;

int64_t total(std::span<const int> times) {
  return std::accumulate(times.begin(), times.end(), int64_t{0});
}

// What a group did long ago says nothing about the job now.
bool is_current(const Membership& group, int64_t window_us) {
  if (group.queues.empty() || group.queues.front().calls.empty()) return false;
  return group.queues.front().calls.back().age <= std::max(kLeastIdleSeconds, window_us / 4e6);
}

// One rank's times in the same blocks as the other members'.
struct Window {
  const Membership* view;
  std::span<const int> work, wait;
};

MaybeFinding find_in_window(const Job& job, const Group& group, std::vector<Window> windows) {
  const auto slowest =
      std::ranges::max_element(windows, {}, [](const Window& each) { return total(each.work); });
  const RankState& rank = *job.rank(group.members[slowest - windows.begin()]);
  const Window own = *slowest;
  windows.erase(slowest);

  // One that is late without having worked longer was kept waiting elsewhere.
  const int64_t work = total(own.work);
  const auto keeps_up = [&](const Window& other) {
    return total(other.work) > (1 - kLateShare) * work;
  };
  if (std::ranges::any_of(windows, keeps_up) || !is_current(*own.view, work)) return std::nullopt;

  std::vector<int64_t> margins;
  int64_t loss = 0;
  for (size_t i = 0; i < own.wait.size(); ++i) {
    const int next =
        std::ranges::min(windows, {}, [&](const Window& other) { return other.wait[i]; }).wait[i];
    loss += margins.emplace_back(int64_t{next} - own.wait[i]);
  }
  std::ranges::sort(margins, std::greater());
  const int64_t typical = margins[kLateBlocks - 1];
  int64_t regular_loss = 0;
  for (int64_t margin : margins) regular_loss += std::min(margin, 3 * typical);
  if (typical < kLeastMarginUs || loss < kLeastLossUs || loss < kLateShare * work ||
      2 * regular_loss < loss)
    return std::nullopt;

  // The stages of a pipeline differ, and wait for each other, by design.
  for (const Membership& view : rank.groups) {
    const auto is_busy_lane = [](const Queue& queue) {
      return queue.peer >= 0 && queue.enqueued >= kLateBlocks;
    };
    if (std::ranges::any_of(view.queues, is_busy_lane)) return std::nullopt;
  }
  return Finding{.kind = "straggler",
                 .culprits = {rank.rank},
                 .cause = concat("keeps coming last in group '", printable(group.model->name),
                                 "': the others waited for ", in_seconds(loss / 1e6),
                                 " of its latest ", in_seconds(work / 1e6), " of work")};
}

MaybeFinding find_at_scale(const Job& job, const Group& group, size_t scale) {
  std::vector<const Membership*> views;
  int64_t end = INT64_MAX, begin = 0;
  for (int member : group.members) {
    const Membership* view = job.membership(member, group);
    if (view == nullptr || scale >= view->timings.size()) return std::nullopt;
    const Timings& timings = view->timings[scale];
    if (timings.work_us.size() != timings.wait_us.size() || timings.blocks < 0) return std::nullopt;
    views.push_back(view);
    end = std::min(end, timings.blocks);
    begin = std::max(begin, timings.blocks - std::ssize(timings.work_us));
  }
  for (int64_t length : kWindows) {
    length = std::min(length, end - begin);
    if (length < kLateBlocks) break;
    std::vector<Window> windows;
    for (const Membership* view : views) {
      const Timings& timings = view->timings[scale];
      const size_t first = timings.work_us.size() - (timings.blocks - end) - length;
      windows.push_back({view, std::span(timings.work_us).subspan(first, length),
                         std::span(timings.wait_us).subspan(first, length)});
    }
    if (auto found = find_in_window(job, group, std::move(windows))) return found;
  }
  return std::nullopt;
}

}  // namespace

MaybeFinding find_straggler(const Job& job) {
  for (const auto& [id, group] : job.groups) {
    for (size_t scale = 0; group.members.size() > 1 && scale < group.model->timings.size();
         ++scale) {
      if (auto found = find_at_scale(job, group, scale)) return found;
    }
  }
  return std::nullopt;
}

bool is_kept_waiting(const Membership& group) {
  for (const Timings& timings : group.timings) {
    for (int64_t length : kWindows) {
      length = std::min(length, std::ssize(timings.wait_us));
      const auto waits = std::span(timings.wait_us).last(length);
      const int64_t waited = total(waits),
                    whole = waited + total(std::span(timings.work_us).last(length));
      const auto long_waits =
          std::ranges::count_if(waits, [](int wait) { return wait >= kLeastMarginUs; });
      if (long_waits >= kLateBlocks && waited >= kLeastLossUs && waited >= kLateShare * whole &&
          is_current(group, whole))
        return true;
    }
  }
  return false;
}

}  // namespace npu::diagnosis
