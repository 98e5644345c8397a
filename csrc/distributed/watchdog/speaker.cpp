#include "distributed/watchdog/speaker.h"

#include "distributed/diagnosis/diagnose.h"
#include "distributed/diagnosis/job.h"

namespace npu::watchdog {
namespace {

using diagnosis::Incident;
using diagnosis::RankState;
using diagnosis::Snapshot;
using diagnosis::Verdict;

constexpr double kTakeOverAfter = 0.7;
constexpr double kStoreSilentAfter = 1;
// Stacks are asked for ahead of a verdict, and the verdict waits for them only briefly.
constexpr double kStackLead = 1.5;
constexpr double kStackPatience = 1;
constexpr size_t kMostStacks = 8;
// Slowness may last, so it is looked into only now and then.
constexpr double kSlowLookPeriod = 0.2;
constexpr double kInquiryTime = 0.6;
// When a stall ends, its victims set off one by one, and each looks stalled for a moment.
constexpr double kSuccessorTime = 0.7;
constexpr double kCalmToResolve = 0.5;
constexpr double kCalmToResolveStraggler = 10;

}  // namespace

Speaker::Speaker(const Config& config, const Roster& roster, Board& board, Reporter& reporter,
                 c10::intrusive_ptr<c10d::Store> store)
    : config_(config), roster_(roster), board_(board), reporter_(reporter) {
  if (roster.nodes > 1)
    link_ = StoreLink::start(std::move(store), roster.self.node, roster.nodes,
                             roster.self.rank == roster.local_ranks().front());
}

bool Speaker::is_speaker() const {
  const auto first = std::ranges::find_if(board_.seats(), [](const auto& entry) {
    return !entry.second.has_exited && entry.second.silent < kTakeOverAfter;
  });
  return first != board_.seats().end() && first->first == roster_.self.rank;
}

Concern Speaker::node_concern() const {
  Concern most = Concern::kNone;
  for (const auto& [rank, seat] : board_.seats()) {
    // A rank that left after a failure still needs its verdict.
    const Concern concern = seat.header().concern.load();
    if (seat.silent < diagnosis::kSilence || concern == Concern::kFailed)
      most = std::max(most, concern);
  }
  return most;
}

void Speaker::tick(double elapsed, const std::optional<Incident>& warning, bool cannot_wait) {
  const bool speaks = is_speaker() || cannot_wait;
  Concern concern = speaks ? node_concern() : Concern::kNone;
  since_look_ += elapsed;
  look_left_ -= elapsed;
  if (concern == Concern::kSlow) {
    // Across nodes a look costs every node's state, so larger jobs take longer between looks.
    if (since_look_ >= (link_ ? kInquiryTime * roster_.nodes : kSlowLookPeriod)) {
      since_look_ = 0;
      look_left_ = link_ ? kInquiryTime : 1e-9;
    }
    if (look_left_ <= 0) concern = Concern::kNone;
  }

  StoreLink::Inbox inbox;
  if (link_) {
    inbox = link_->collect();
    store_silent_ =
        inbox.rounds == std::exchange(store_rounds_, inbox.rounds) ? store_silent_ + elapsed : 0;
    ask_for_stacks(inbox.stacks_wanted);
    for (const Incident& incident : inbox.incidents) announce(incident);
  }
  const bool is_alone =
      !link_ || inbox.is_lost || store_silent_ >= kStoreSilentAfter || cannot_wait;
  if (proposal_) {
    proposal_age_ += elapsed;
    if (is_alone || proposal_age_ >= kStoreSilentAfter) announce(*proposal_);
  } else if (concern != Concern::kNone && (is_alone || inbox.is_judge)) {
    judge(gather(inbox), warning, elapsed);
    if (proposal_ && is_alone) announce(*proposal_);
  } else if (speaks && concern == Concern::kNone) {
    stacks_wanted_.clear();
    resolve(warning, elapsed);
  }
  if (!link_) return;
  const bool answers = inbox.is_asked && !inbox.is_lost;
  link_->post({speaks, concern != Concern::kNone, concern == Concern::kFailed, stacks_wanted_,
               answers ? std::optional(local_states()) : std::nullopt, std::exchange(unsent_, {})});
}

std::vector<RankState> Speaker::local_states() const {
  std::vector<RankState> states;
  for (const Roster::Member& member : roster_.members) {
    if (member.node != roster_.self.node) continue;
    states.push_back(board_.read(member.rank).value_or(blank_state(member, "unknown")));
    for (diagnosis::Membership& group : states.back().groups) group.totals.clear();
  }
  return states;
}

Snapshot Speaker::gather(const StoreLink::Inbox& inbox) const {
  Snapshot snapshot{local_states(), config_.stall_limit, config_.heartbeat_limit, false,
                    roster_.store};
  if (!link_) return snapshot;
  if (inbox.is_lost || store_silent_ >= kStoreSilentAfter) {
    snapshot.store.state = inbox.is_lost ? "lost" : "silent";
    snapshot.store.silent = store_silent_;
  }
  const bool has_views = inbox.nodes && snapshot.store.state == "ok";
  for (const Roster::Member& member : roster_.members) {
    if (member.node == roster_.self.node) continue;
    RankState& state = snapshot.ranks.emplace_back(blank_state(member, "unknown"));
    if (!has_views) continue;
    const StoreLink::NodeView& node = (*inbox.nodes)[member.node];
    const auto known = std::ranges::find(node.ranks, member.rank, &RankState::rank);
    // Of an old answer, only an exit is still true.
    const bool is_current = node.has_answered && node.silent < diagnosis::kSilence;
    if (known != node.ranks.end() && (is_current || known->state == "exited")) state = *known;
    if (state.state == "exited" && !is_current) state.silent += node.silent;
    state.node_silent = node.silent;
  }
  return snapshot;
}

void Speaker::judge(Snapshot snapshot, const std::optional<Incident>& warning, double elapsed) {
  const Verdict verdict = diagnose(snapshot);
  const bool is_ready = has_stacks(verdict, snapshot, elapsed);
  if (verdict.kind.empty() || verdict.due_in > 0) return resolve(warning, elapsed);
  calm_ = 0;
  const bool goes_on = warning && !warning->resolved && warning->kind == verdict.kind &&
                       warning->culprit_ranks == verdict.culprit_ranks;
  const bool succeeds = warning && !warning->resolved && !goes_on;
  const double standing = succeeds && verdict.kind == successor_.kind &&
                                  verdict.culprit_ranks == successor_.culprit_ranks
                              ? successor_age_ + elapsed
                              : 0;
  successor_ = verdict;
  successor_age_ = standing;
  if (!is_ready || (!verdict.fatal && (goes_on || (succeeds && standing < kSuccessorTime)))) return;
  for (RankState& rank : snapshot.ranks) {
    for (diagnosis::Membership& group : rank.groups) {
      if (verdict.kind != "straggler") group.timings.clear();
    }
  }
  const int number = warning ? warning->number % (INT32_MAX - 1) + !goes_on : 1;
  issue(reporter_.make_incident(verdict, std::move(snapshot), number));
}

bool Speaker::has_stacks(const Verdict& verdict, const Snapshot& snapshot, double elapsed) {
  std::vector<int>& wanted = stacks_wanted_;
  wanted.clear();
  if (verdict.kind == "stalled" && verdict.due_in <= kStackLead) {
    std::ranges::merge(verdict.culprit_ranks, verdict.suspect_ranks, std::back_inserter(wanted));
  }
  wanted.resize(std::min(wanted.size(), kMostStacks));
  ask_for_stacks(wanted);
  const bool lacks_one = std::ranges::any_of(snapshot.ranks, [&](const RankState& rank) {
    return rank.state == "running" && rank.stack.empty() &&
           std::ranges::count(wanted, rank.rank) > 0;
  });
  awaiting_stacks_ = lacks_one ? awaiting_stacks_ + elapsed : 0;
  return !lacks_one || awaiting_stacks_ >= kStackPatience;
}

void Speaker::ask_for_stacks(const std::vector<int>& ranks) const {
  for (int rank : ranks) {
    const auto seat = board_.seats().find(rank);
    if (seat != board_.seats().end()) seat->second.header().stack_wanted = 1;
  }
}

void Speaker::resolve(const std::optional<Incident>& warning, double elapsed) {
  // Another node may be judging, and see what this one does not.
  if (!warning || warning->resolved || (link_ && !has_warned_)) return;
  calm_ += elapsed;
  if (calm_ < (warning->kind == "straggler" ? kCalmToResolveStraggler : kCalmToResolve)) return;
  Incident over = *warning;
  over.resolved = true;
  issue(std::move(over));
}

void Speaker::issue(Incident incident) {
  has_warned_ = !incident.resolved;
  if (link_) unsent_.push_back(incident);
  if (incident.fatal) {
    proposal_ = std::move(incident);
  } else {
    announce(incident);
  }
}

// The file comes first, so that it is there when a rank raises.
void Speaker::announce(const Incident& incident) {
  if (board_.posted(/*fatal=*/true)) return;
  reporter_.write(incident);
  if (!board_.post(incident)) {
    if (const auto first = board_.posted(/*fatal=*/true)) reporter_.write(*first);
  } else if (incident.resolved) {
    say("resolved: " + incident.summary);
  } else {
    say(reporter_.message(incident));
  }
}

void Speaker::leave(bool process_goes_on) {
  if (!link_) return;
  std::vector<RankState> states = local_states();
  std::ranges::find(states, roster_.self.rank, &RankState::rank)->state = "exited";
  link_->stop(std::move(states), roster_.hosts_store && !process_goes_on);
}

}  // namespace npu::watchdog
