// A node's status board: a folder for one attempt of one job, with a shared-memory file per rank.
//
//   <root>/boards/<job>-node<n>/rank-<rank>    BoardHeader, then a RankState as JSON
//                               job.json       BoardInfo
//                               warning.json   the latest Incident that is not fatal
//                               verdict.json   the fatal Incident
//
// <root> is torch_npu-<uid> in /dev/shm, or in the temporary directory if that has no room. Only
// its user can open it. A rank holds an open-file-description write lock on its file while it
// lives, so liveness rests on no pid. The last rank to leave removes the folder.
#pragma once

#include <atomic>
#include <chrono>
#include <filesystem>
#include <map>
#include <optional>

#include "distributed/diagnosis/snapshot.h"
#include "driver/os.h"

namespace npu::watchdog {

// How much a rank wants the job to be looked at.
enum class Concern : uint32_t { kNone, kSlow, kWaiting, kFailed };

// torch_npu/distributed/watchdog/_board.py reads this too. All numbers are little-endian.
struct BoardHeader {
  static constexpr uint64_t kMagic = 0x31'44'52'41'4f'42'50'4e;  // "NPBOARD1": version 1.
  static constexpr size_t kTextBytes = 256 << 10;

  std::atomic<uint64_t> magic;      // @0, written last.
  std::atomic<uint64_t> heartbeat;  // @8, CLOCK_MONOTONIC nanoseconds when the text was gathered.
  // @16. Text `serial % 2` is whole. A reader copies it, and retries if the serial has changed.
  std::atomic<uint64_t> serial;
  std::atomic<uint32_t> lengths[2];    // @24
  std::atomic<Concern> concern;        // @32
  std::atomic<uint32_t> notices;       // @36, counts this rank's changes to the two incident files.
  std::atomic<uint32_t> stack_wanted;  // @40, set by peers.
  std::atomic<uint32_t> signalled;     // @44, set by the SIGTERM handler.
  alignas(64) char texts[2][kTextBytes];  // @64
};

struct BoardInfo {
  std::string job;
  std::string run_id;
  int node = 0;
  int size = 0;            // Of the job.
  std::vector<int> ranks;  // On this node.
  NPU_FIELDS(job, run_id, node, size, ranks)
};

// Used by one thread at a time.
class Board {
 public:
  // One local rank's file, as this rank has watched it.
  struct Seat {
    BoardHeader& header() const { return *reinterpret_cast<BoardHeader*>(mapping->data()); }

    Fd file;
    std::shared_ptr<const Mapping> mapping;
    uint64_t heartbeat = 0;
    double silent = 0;
    bool has_exited = false;
  };

  // Creates this rank's file, and removes the boards of jobs that were killed.
  Board(BoardInfo info, int rank);
  Board(const Board&) = delete;
  ~Board();

  const std::filesystem::path& folder() const { return folder_; }
  BoardHeader& own() const { return seats_.at(rank_).header(); }
  const std::map<int, Seat>& seats() const { return seats_; }

  void publish(const diagnosis::RankState& state, std::chrono::nanoseconds gathered_at);
  // Looks at the peers' heartbeats and locks, `elapsed` seconds after the last look.
  void observe(double elapsed);
  // Nothing if the rank has no file, or an unreadable one.
  std::optional<diagnosis::RankState> read(int rank) const;

  // A fatal incident is posted only if it is the first. Returns whether it was posted.
  bool post(const diagnosis::Incident& incident);
  std::optional<diagnosis::Incident> posted(bool fatal) const;
  // Changes whenever something is posted.
  uint64_t post_count() const;

 private:
  const BoardInfo info_;
  const int rank_;
  std::filesystem::path folder_;
  Fd lock_;
  std::map<int, Seat> seats_;
};

}  // namespace npu::watchdog
