// What a rank tells its monitor. These mirror torch_npu_watchdog/board/records.py, which says what
// each field means. Ranks are global, and durations are in seconds.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace npu::watchdog {

struct Call {
  std::string op;
  int64_t sequence = 0;
  int64_t count = 0;
  std::string dtype;
  std::string reduction;
  int root = -1;
  int tag = 0;
  std::string site;
  std::string label;
  double age = 0;
  std::vector<int64_t> sends;
  std::vector<int64_t> expects;
  double waited = 0;
};

// A number of calls, and the rolling signature of that many.
using Mark = std::pair<int64_t, uint64_t>;

struct Queue {
  std::string kind = "collective";
  int peer = -1;
  int64_t enqueued = 0;
  int64_t started = 0;
  int64_t completed = 0;
  bool awaited = false;
  double waited = 0;
  double timeout = 0;
  std::vector<Call> calls;
  bool background = false;
  bool listens = false;
  std::vector<Mark> marks;
};

inline constexpr double kDurationBounds[] = {1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, 10, 100};

struct Totals {
  std::string op;
  int64_t count = 0;
  int64_t bytes = 0;
  double seconds = 0;
  std::vector<int64_t> buckets;
};

struct Timings {
  int block = 1;
  int64_t blocks = 0;
  std::vector<int> work_us;
  std::vector<int> wait_us;
};

struct Membership {
  std::string id;
  std::string name;
  int number = 0;
  std::vector<int> members;
  std::string state = "open";
  std::string failure;
  double failed_for = 0;
  bool unchecked = false;
  std::vector<Queue> queues;
  std::vector<Timings> timings;
  std::vector<Totals> totals;
};

struct RankState {
  int rank = 0;
  std::string host;
  int pid = 0;
  int device = 0;
  std::string ending;
  std::string fault;
  std::string detail;
  bool blocked = false;
  bool waits_elsewhere = false;
  bool paused = false;
  int64_t memory = 0;
  std::vector<Membership> groups;
};

struct TraceEntry {
  int group = 0;
  std::string kind;
  int peer = -1;
  Call call;
  std::string state;
  int64_t collectives = 0, transfers = 0;
  std::optional<std::vector<int64_t>> input_sizes, output_sizes;
  std::string scalar_type;
  int64_t created_ns = 0, started_ns = 0, ended_ns = 0;
  double timeout = 0;
  bool awaited = false, background = false, listens = false;
};

struct TracedGroup {
  int number = 0;
  std::string name;
  std::vector<int> members;
};

struct Trace {
  int rank = 0;
  int64_t first = 0;
  std::vector<TracedGroup> groups;
  std::vector<TraceEntry> entries;
};

// As runs of three: first, step, count.
std::vector<int> pack_ranks(const std::vector<int>& ranks);

}  // namespace npu::watchdog
