#include "distributed/watchdog/rank_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "distributed/watchdog/as_json.h"
#include "util/error.h"

namespace npu::watchdog {

static_assert(offsetof(RankFileHeader, seen_running) == 40 &&
              offsetof(RankFileHeader, verdict) == 64);

RankFile::RankFile(const Path& board, int rank) : path_(board / concat("hccl-", rank)) {
  // Open for reading too, so that a write neither waits for a monitor nor raises SIGPIPE.
  monitor_ = Fd(open((board / "wake").c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC | O_NOFOLLOW),
                "open the status board");
  lock_ = Fd(open(path_.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR),
             "create the status board");
  flock lock{};
  lock.l_type = F_WRLCK;
  // All room is taken now: a full file system would later crash the writer.
  const size_t size = round_up(sizeof(RankFileHeader), getpagesize());
  if (fcntl(lock_.get(), F_OFD_SETLK, &lock) != 0 ||
      (errno = posix_fallocate(lock_.get(), 0, size)) != 0) {
    const Error error = system_error("set up the status board " + path_.string());
    unlink(path_.c_str());
    throw error;
  }
  // From a descriptor of its own, because a mapping keeps the lock of the one it was made from.
  mapping_ = Mapping::of_part(
      Fd(open(path_.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW), "open the status board"), 0, size);
  header().magic = RankFileHeader::kMagic;
}

void RankFile::publish(const RankState& state, std::chrono::nanoseconds gathered_at) {
  std::string text = as_json(state);
  // The oldest groups matter most, and the first is the default group.
  for (RankState part; text.size() > RankFileHeader::kTextBytes; text = as_json(part)) {
    if (part.groups.empty()) part = state;
    part.groups.resize(part.groups.size() / 2);
  }
  RankFileHeader& own = header();
  const uint64_t serial = own.serial.load() + 1;
  std::memcpy(own.texts[serial % 2], text.data(), text.size());
  own.lengths[serial % 2] = static_cast<uint32_t>(text.size());
  own.serial = serial;
  own.heartbeat = gathered_at.count();
}

void RankFile::publish(const Trace& trace) const {
  write_whole(path_.string() + ".trace", as_json(trace));
  wake_monitor();
}

void RankFile::wake_monitor() const {
  [[maybe_unused]] const ssize_t written = write(monitor_.get(), "!", 1);
}

std::optional<std::string> RankFile::verdict() const {
  const size_t length = header().verdict_length.load();
  if (length == 0) return std::nullopt;
  return std::string(header().verdict, std::min(length, RankFileHeader::kVerdictBytes));
}

void RankFile::unlock() {
  lock_ = {};
  wake_monitor();
}

}  // namespace npu::watchdog
