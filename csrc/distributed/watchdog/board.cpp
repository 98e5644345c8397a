#include "distributed/watchdog/board.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cstring>

#include "distributed/diagnosis/diagnose.h"
#include "distributed/watchdog/files.h"
#include "driver/error.h"

namespace npu::watchdog {
namespace {

using diagnosis::Incident;
using diagnosis::RankState;

static_assert(offsetof(BoardHeader, signalled) == 44 && offsetof(BoardHeader, texts) == 64);

// A board this young may be one whose ranks have not locked their files yet.
constexpr double kYoungBoard = 10;

Path rank_file(const Path& folder, int rank) {
  return folder / concat("rank-", rank);
}

Path incident_file(const Path& folder, bool fatal) {
  return folder / (fatal ? "verdict.json" : "warning.json");
}

flock whole_file() {
  flock lock{};
  lock.l_type = F_WRLCK;
  return lock;
}

bool is_locked(int file) {
  flock lock = whole_file();
  return fcntl(file, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void remove_if_deserted(const Path& folder) {
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry(folder, ignored), end; entry != end;
       entry.increment(ignored)) {
    const int file = open(entry->path().c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (file >= 0 && is_locked(Fd(file, "").get())) return;
  }
  std::filesystem::remove_all(folder, ignored);
}

void remove_killed_jobs(const Path& boards) {
  std::error_code ignored;
  for (std::filesystem::directory_iterator entry(boards, ignored), end; entry != end;
       entry.increment(ignored)) {
    if (age_of(entry->path()) > kYoungBoard) remove_if_deserted(entry->path());
  }
}

// The choice must not depend on the moment, or a node's ranks could choose differently.
Path boards_folder() {
  struct statvfs space{};
  const bool has_room = statvfs("/dev/shm", &space) == 0 && access("/dev/shm", W_OK) == 0 &&
                        space.f_blocks * space.f_frsize >= (size_t{32} << 20);
  return private_folder(has_room ? "/dev/shm" : temporary_directory(), "boards");
}

std::optional<Board::Seat> open_seat(const Path& path) {
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC | O_NOFOLLOW);
  if (file < 0) return std::nullopt;
  Board::Seat seat{Fd(file, ""), nullptr};
  uint64_t magic = 0;
  if (pread(file, &magic, sizeof(magic), 0) != sizeof(magic) || magic != BoardHeader::kMagic) {
    return std::nullopt;
  }
  seat.mapping = Mapping::of(seat.file, Mapping::kReadWrite);
  if (seat.mapping->size() < sizeof(BoardHeader)) return std::nullopt;
  return seat;
}

}  // namespace

Board::Board(BoardInfo info, int rank) : info_(std::move(info)), rank_(rank) {
  const Path boards = boards_folder();
  if (rank == info_.ranks.front()) remove_killed_jobs(boards);
  folder_ = boards / concat(info_.job, "-node", info_.node);
  create_folders(folder_);
  const Path path = rank_file(folder_, rank);
  // Its own descriptor, because a mapping would keep the lock of the one that it was made from.
  lock_ = Fd(open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR),
             "create the status board");
  flock lock = whole_file();
  const uint64_t magic = BoardHeader::kMagic;
  // All room is taken now: a full file system would later crash the writer.
  if (fcntl(lock_.get(), F_OFD_SETLK, &lock) != 0 ||
      (errno = posix_fallocate(lock_.get(), 0, round_up(sizeof(BoardHeader), getpagesize()))) !=
          0 ||
      pwrite(lock_.get(), &magic, sizeof(magic), 0) != sizeof(magic)) {
    const Error error = system_error("set up the status board " + path.string());
    unlink(path.c_str());
    throw error;
  }
  seats_.emplace(rank, open_seat(path).value());
  write_whole(folder_ / "job.json", serialize(info_));
}

Board::~Board() {
  lock_ = {};
  remove_if_deserted(folder_);
}

void Board::publish(const RankState& state, std::chrono::nanoseconds gathered_at) {
  std::string text = serialize(state);
  // The oldest groups matter most, and the first is the default group.
  for (RankState part; text.size() > BoardHeader::kTextBytes; text = serialize(part)) {
    if (part.groups.empty()) part = state;
    part.groups.resize(part.groups.size() / 2);
  }
  BoardHeader& header = own();
  const uint64_t serial = header.serial.load() + 1;
  std::memcpy(header.texts[serial % 2], text.data(), text.size());
  header.lengths[serial % 2] = static_cast<uint32_t>(text.size());
  header.serial = serial;
  header.heartbeat = gathered_at.count();
}

void Board::observe(double elapsed) {
  for (int rank : info_.ranks) {
    if (seats_.contains(rank)) continue;
    if (auto seat = open_seat(rank_file(folder_, rank))) seats_.emplace(rank, std::move(*seat));
  }
  for (auto& [rank, seat] : seats_) {
    const uint64_t heartbeat = seat.header().heartbeat.load();
    seat.silent = heartbeat == std::exchange(seat.heartbeat, heartbeat) ? seat.silent + elapsed : 0;
    // A living rank beats, so the lock is worth a system call only when it does not.
    if (seat.silent > 0 && !seat.has_exited) seat.has_exited = !is_locked(seat.file.get());
  }
}

std::optional<RankState> Board::read(int rank) const {
  const auto found = seats_.find(rank);
  if (found == seats_.end()) return std::nullopt;
  const Seat& seat = found->second;
  const BoardHeader& header = seat.header();
  std::optional<RankState> state;
  for (int attempt = 0; attempt < 4 && !state; ++attempt) {
    const uint64_t serial = header.serial.load();
    const std::string text(header.texts[serial % 2],
                           std::min<size_t>(header.lengths[serial % 2], BoardHeader::kTextBytes));
    std::atomic_thread_fence(std::memory_order_acquire);
    if (header.serial.load() == serial) state = try_parse<RankState>(text);
  }
  if (!state) return std::nullopt;
  state->rank = rank;
  state->state = seat.has_exited ? "exited" : "running";
  state->silent = seat.silent;
  if (header.signalled.load() != 0 && state->ending != "exception") state->ending = "signal";
  return state;
}

bool Board::post(const Incident& incident) {
  const bool is_posted = write_whole(incident_file(folder_, incident.fatal), serialize(incident),
                                     incident.fatal ? IfExists::kKeep : IfExists::kReplace);
  ++own().notices;
  return is_posted;
}

std::optional<Incident> Board::posted(bool fatal) const {
  auto incident = try_parse<Incident>(read_whole(incident_file(folder_, fatal)).value_or(""));
  const bool is_valid =
      incident && incident->fatal == fatal && diagnosis::is_known_kind(incident->kind);
  return is_valid ? incident : std::nullopt;
}

uint64_t Board::post_count() const {
  uint64_t count = 0;
  for (const auto& [rank, seat] : seats_) count += seat.header().notices.load();
  return count;
}

}  // namespace npu::watchdog
