// This rank's file on its node's status board, through which it talks with the monitor.
// torch_npu_watchdog/board/layout.py describes the board, and has the same header.
#pragma once

#include <atomic>
#include <chrono>

#include "distributed/progress/rank_state.h"
#include "util/files.h"
#include "util/os.h"

namespace npu::watchdog {

struct RankFileHeader {
  static constexpr uint64_t kMagic = 0x32'44'52'41'4f'42'50'4e;  // "NPBOARD2"
  static constexpr size_t kVerdictBytes = 64 << 10;
  static constexpr size_t kTextBytes = 256 << 10;

  std::atomic<uint64_t> magic;
  std::atomic<uint64_t> heartbeat;
  std::atomic<uint64_t> serial;
  std::atomic<uint32_t> lengths[2];
  std::atomic<uint32_t> signalled;
  std::atomic<uint32_t> has_raised;
  // The monitor writes the next five.
  std::atomic<uint64_t> seen_running;
  std::atomic<uint32_t> released;
  std::atomic<uint32_t> traces_wanted;
  std::atomic<uint32_t> verdict_length;
  alignas(64) char verdict[kVerdictBytes];
  char texts[2][kTextBytes];
};

// Any thread may use the header, wake the monitor and read the verdict. The rest is for one.
class RankFile {
 public:
  RankFile(const Path& board, int rank);

  RankFileHeader& header() const { return *reinterpret_cast<RankFileHeader*>(mapping_->data()); }
  void publish(const RankState& state, std::chrono::nanoseconds gathered_at);
  void publish(const Trace& trace) const;
  void wake_monitor() const;
  std::optional<std::string> verdict() const;
  // Tells the monitor that this rank has left. The header stays.
  void unlock();

 private:
  const Path path_;
  Fd lock_;
  Fd monitor_;
  std::shared_ptr<const Mapping> mapping_;
};

}  // namespace npu::watchdog
