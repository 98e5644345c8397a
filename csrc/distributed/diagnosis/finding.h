// The rules of evidence. Each looks for one family of kinds, and finds it or nothing.
#pragma once

#include <set>

#include "distributed/diagnosis/job.h"

namespace npu::diagnosis {

struct Finding {
  std::string kind;
  bool fatal = false;
  double due_in = 0;
  std::set<int> culprits{};
  std::set<int> suspects{};
  std::string cause{};               // Completes "<kind>: culprit rank 3 ...".
  std::vector<std::string> notes{};  // Evidence that only this rule knows.
  std::vector<const Wait*> waits{};  // Those that it explains.
};

using MaybeFinding = std::optional<Finding>;

MaybeFinding find_reported_fault(const Job& job);  // device_error, nonfinite
MaybeFinding find_mismatch(const Job& job);
MaybeFinding find_dead(const Job& job);
MaybeFinding find_silent(const Job& job);            // frozen, unreachable
MaybeFinding find_stuck(const Job& job);             // stalled, deadlock, hung
MaybeFinding find_missing_evidence(const Job& job);  // The store or a dump is lost.
MaybeFinding find_straggler(const Job& job);

// For frozen ranks, unreachable nodes and deadlocks.
inline constexpr double kWarnAfter = 5;

}  // namespace npu::diagnosis
