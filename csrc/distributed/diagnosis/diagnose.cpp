#include "distributed/diagnosis/diagnose.h"

#include <algorithm>

#include "distributed/diagnosis/finding.h"
#include "distributed/diagnosis/wording.h"
#include "driver/printable.h"
#include "driver/text.h"

namespace npu::diagnosis {
namespace {

constexpr size_t kMostLines = 8;
constexpr size_t kMostCulpritsShown = 3;

const std::map<std::string_view, const char*>& advice() {
  static const auto& by_kind = *new std::map<std::string_view, const char*>{
      {"dead",
       "Read that rank's output. If it has none, look for the out-of-memory killer in dmesg."},
      {"mismatch",
       "Make every rank call the same operations in the same order, with sizes and dtypes that "
       "fit."},
      {"device_error", "Take that device out of the job and check it."},
      {"nonfinite",
       "Find where that rank's values became NaN: its data, the loss scale or the learning rate."},
      {"frozen", "Check whether that process is stopped, under a debugger or starved of memory."},
      {"unreachable", "Check that node and the network to it."},
      {"deadlock",
       "Make the ranks call these in one order, or put sends and receives in one "
       "batch_isend_irecv."},
      {"stalled",
       "See what that rank is doing. If that is meant to take long, raise "
       "TORCH_HCCL_STALL_WARN_SEC and the group's timeout."},
      {"hung", "Check the links between these ranks."},
      {"straggler", "Compare that rank's data, device and host load with the others'."},
  };
  return by_kind;
}

// The rules, strongest first.
MaybeFinding strongest(const Job& job) {
  // Its groups fail and its peers wait by design, so only a rank's own word counts.
  if (std::ranges::any_of(job.snapshot.ranks, &RankState::paused)) return find_reported_fault(job);
  MaybeFinding warning, early;
  for (const auto rule : {find_reported_fault, find_mismatch, find_dead, find_silent, find_stuck,
                          find_missing_evidence, find_straggler}) {
    MaybeFinding found = rule(job);
    if (!found) continue;
    if (found->fatal) return found;
    // A frozen rank is stalled too, and should not be called that while its warning is near.
    const bool is_explained = early && (early->kind == "frozen" || early->kind == "unreachable");
    if (found->due_in <= 0 && !warning && !is_explained) {
      warning = std::move(found);
    } else if (!early) {
      early = std::move(found);
    }
  }
  return warning ? warning : early;
}

std::string indented(const std::string& text) {
  std::string lines = "      ";
  for (char letter : printable(text, /*keep_newlines=*/true)) {
    lines += letter == '\n' ? "\n      " : std::string(1, letter);
  }
  return lines.substr(0, lines.find_last_not_of(" \n") + 1) + "\n";
}

std::string describe_culprit(const Job& job, int number) {
  const RankState* rank = job.rank(number);
  if (rank == nullptr) return concat("  rank ", number, " has never registered.\n");
  std::string text = concat("  rank ", number);
  text += rank->host.empty()
              ? ":"
              : concat(" is on host ", printable(rank->host), ", pid ", rank->pid, ".");
  const Call* last = nullptr;
  for (const Membership& group : rank->groups) {
    for (const Queue& queue : group.queues) {
      for (const Call& call : queue.calls) {
        if (last == nullptr || call.age <= last->age) last = &call;
      }
    }
  }
  if (last != nullptr) text += concat(" Its last known call was ", describe_with_site(*last), ".");
  text += "\n";
  if (!rank->detail.empty()) text += indented(rank->detail);
  if (!rank->stack.empty() && rank->state == "running") {
    text += "    Its Python stack:\n" + indented(rank->stack);
  }
  return text;
}

std::vector<std::string> describe_waits(const Finding& finding) {
  std::vector<std::string> lines;
  for (const Wait* wait : finding.waits) {
    std::map<std::string, std::set<int>> by_site;
    for (const Waiter& waiter : wait->waiters) {
      if (waiter.call != nullptr) by_site[at_site(waiter.call)].insert(waiter.rank->rank);
    }
    for (const auto& [site, ranks] : by_site) {
      lines.push_back(concat(name_ranks(ranks), agreeing(ranks, " waits", " wait"), " in ",
                             describe(*wait), site));
    }
  }
  return lines;
}

std::string as_lines(const std::vector<std::string>& lines) {
  std::string text;
  for (size_t i = 0; i < std::min(lines.size(), kMostLines); ++i) text += "  " + lines[i] + ".\n";
  return lines.size() > kMostLines ? concat(text, "  (", lines.size() - kMostLines, " more.)\n")
                                   : text;
}

std::string write_report(const Job& job, const Finding& finding, const std::string& summary) {
  std::string report = summary + "\n" + as_lines(finding.notes) + as_lines(describe_waits(finding));
  size_t shown = 0;
  for (int rank : finding.culprits) {
    if (shown++ < kMostCulpritsShown) report += describe_culprit(job, rank);
  }
  if (!finding.suspects.empty()) report += "  Suspect: " + name_ranks(finding.suspects) + ".\n";
  if (job.snapshot.store.state != "ok") {
    report += concat("  The evidence is partial: without the store at ",
                     printable(job.snapshot.store.address), ", other nodes cannot be asked.\n");
  }
  return concat(report, "  Next: ", advice().at(finding.kind));
}

}  // namespace

Verdict diagnose(const Snapshot& snapshot) {
  const Job job(snapshot);
  const MaybeFinding finding = strongest(job);
  if (!finding) return {};
  const std::string who =
      finding->culprits.empty() ? "no culprit," : "culprit " + name_ranks(finding->culprits);
  const std::string summary = concat(finding->kind, ": ", who, " ", finding->cause, ".");
  return {finding->kind,
          finding->fatal,
          std::max(finding->due_in, 0.0),
          {finding->culprits.begin(), finding->culprits.end()},
          {finding->suspects.begin(), finding->suspects.end()},
          summary,
          write_report(job, *finding, summary)};
}

bool is_known_kind(std::string_view kind) {
  return advice().contains(kind);
}

}  // namespace npu::diagnosis
