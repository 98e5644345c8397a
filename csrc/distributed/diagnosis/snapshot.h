// What the ranks of a job say about themselves. It travels as JSON with these field names, on the
// status board, through the store and in incident files, so fields may be added but never changed.
//
// Ranks are global. Times are durations in seconds, each measured on one node's clock, and they
// leave out any time in which the observer was stopped.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "driver/archive.h"

namespace npu::diagnosis {

struct Call {
  std::string op;        // "all_reduce", "send", ...; "new_group" while a group is being made.
  int64_t sequence = 0;  // From 1, within its queue.
  int64_t count = 0;     // Elements for each peer; -1 if they differ.
  std::string dtype;
  std::string reduction;
  int root = -1;
  int tag = 0;
  std::string site;   // "train.py:12 in step"
  std::string label;  // What it is for: "layers.7 in backward".
  double age = 0;     // Since it was made.
  // If `count` is -1: elements by rank of the group, or one number for all.
  std::vector<int64_t> sends;
  std::vector<int64_t> expects;
  NPU_FIELDS(op, sequence, count, dtype, reduction, root, tag, site, label, age, sends, expects)
};

// Operations that run in order: a group's collectives, or its transfers of one peer and direction.
struct Queue {
  std::string kind = "collective";  // Or "send" or "recv".
  int peer = -1;
  int64_t enqueued = 0;
  int64_t started = 0;
  int64_t completed = 0;  // A failed operation never counts as completed.
  // The next three are of operation `completed + 1`, if there is one.
  bool awaited = false;
  double waited = 0;
  double timeout = 0;
  std::vector<Call> calls;  // The last completed one, the first few unfinished and the newest.
  NPU_FIELDS(kind, peer, enqueued, started, completed, awaited, waited, timeout, calls)
};

// Upper bounds of Totals::buckets, in seconds. One more bucket holds the rest.
inline constexpr double kDurationBounds[] = {1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100};

// The completed operations of one kind.
struct Totals {
  std::string op;
  int64_t count = 0;
  int64_t bytes = 0;  // Of the inputs.
  double seconds = 0;
  std::vector<int64_t> buckets;  // Not cumulative.
  NPU_FIELDS(op, count, bytes, seconds, buckets)
};

// Sums over the latest blocks of completed collectives, oldest first, in microseconds: how long the
// rank had been working, not blocked, since the collective before; and how long each then took.
struct Timings {
  int block = 1;       // Collectives in each.
  int64_t blocks = 0;  // Since the group was made.
  std::vector<int> work_us;
  std::vector<int> wait_us;
  NPU_FIELDS(block, blocks, work_us, wait_us)
};

// One rank's view of one group.
struct Membership {
  std::string id;              // Equal on all members, and never used again in the job.
  std::string name;            // PyTorch's name: "0" for the default group.
  std::vector<int> members;    // In the group's order, as runs of three: first, step, count.
  std::string state = "open";  // Or "joining" or "left".
  std::string failure;         // Empty, "timeout" or "error".
  double failed_for = 0;
  std::vector<Queue> queues;  // The first is that of the collectives.
  std::vector<Timings> timings;
  std::vector<Totals> totals;  // Only on the board.
  NPU_FIELDS(id, name, members, state, failure, failed_for, queues, timings, totals)
};

// Between a list of ranks and its runs. Unpacking refuses an absurd count.
std::vector<int> pack_ranks(const std::vector<int>& ranks);
std::vector<int> unpack_ranks(const std::vector<int>& runs);

struct RankState {
  int rank = 0;
  int node = 0;
  std::string host;
  int pid = 0;
  std::string state = "running";  // Or "exited", or "unknown" if there is no word from it.
  // How it is ending, if it has said: "finished", "exception" or "signal". One that has exited
  // without saying was killed.
  std::string ending;
  std::string fault;       // What it reports about itself: empty, "device_error" or "nonfinite".
  std::string detail;      // The text of its exception or fault.
  double silent = 0;       // Since its last heartbeat.
  double node_silent = 0;  // Since its node last answered.
  bool blocked = false;    // Whether a thread is waiting for the device or for a group.
  bool waits_elsewhere = false;  // Whether that may be in another job of the process.
  bool paused = false;           // Whether it has asked not to be judged, as during a recovery.
  int64_t memory = 0;            // Allocated bytes.
  std::string stack;             // Of its Python threads, if it was asked.
  std::vector<Membership> groups;
  NPU_FIELDS(rank, node, host, pid, state, ending, fault, detail, silent, node_silent, blocked,
             waits_elsewhere, paused, memory, stack, groups)
};

struct StoreState {
  std::string state = "ok";  // Or "silent" if it does not answer, or "lost" if it has closed.
  double silent = 0;
  std::string address;
  std::vector<int> ranks;  // Those that go down with it.
  NPU_FIELDS(state, silent, address, ranks)
};

struct Snapshot {
  std::vector<RankState> ranks;  // A member of a group that is missing here has never registered.
  double stall_limit = 30;
  double heartbeat_limit = 60;  // 0 for none.
  // No more evidence will come, as for dumps read afterwards: judge whatever is unfinished.
  bool is_final = false;
  StoreState store;
  NPU_FIELDS(ranks, stall_limit, heartbeat_limit, is_final, store)
};

struct Verdict {
  // "dead", "mismatch", "device_error", "nonfinite", "frozen", "unreachable", "deadlock",
  // "stalled", "hung" or "straggler". Empty if nothing is wrong.
  std::string kind;
  bool fatal = false;
  double due_in = 0;  // Until it should be reported, if nothing changes.
  std::vector<int> culprit_ranks;
  std::vector<int> suspect_ranks;
  std::string summary;  // One line, with the kind and the culprits.
  std::string report;   // The summary, the evidence and what to do next. Safe to print.
  NPU_FIELDS(kind, fatal, due_in, culprit_ranks, suspect_ranks, summary, report)
};

// The content of an incident file.
struct Incident {
  int schema = 1;
  std::string kind;
  bool fatal = false;
  std::vector<int> culprit_ranks;
  std::vector<int> suspect_ranks;
  std::string summary;
  std::string report;
  std::string run_id;
  std::string job;  // With `number`, equal in all nodes' files of one incident.
  int number = 0;
  double time = 0;        // Unix time, for people.
  bool resolved = false;  // A warning whose cause has gone.
  Snapshot evidence;      // Without ranks if it was too large to pass between nodes.
  NPU_FIELDS(schema, kind, fatal, culprit_ranks, suspect_ranks, summary, report, run_id, job,
             number, time, resolved, evidence)
};

// Without the ranks' states, which are nearly all of its size.
Incident without_evidence(Incident incident);

}  // namespace npu::diagnosis
