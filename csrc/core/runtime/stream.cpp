#include "core/runtime/stream.h"

#include <c10/util/ScopeExit.h>

#include <array>

#include "core/check/findings.h"
#include "core/check/sanitizer.h"
#include "core/runtime/errors.h"
#include "core/runtime/runtime_options.h"
#include "core/runtime/stream_capture.h"
#include "core/runtime/wait.h"

namespace npu {
namespace {

constexpr int kMaxStreams = 1984;  // A card's limit.
constexpr int kFirstHighPriorityId = 1 + kStreamPoolSize;
constexpr int kFirstLeasedId = kFirstHighPriorityId + kStreamPoolSize;

struct StreamTable {
  std::array<std::atomic<driver::Stream*>, kMaxStreams> streams{};
  std::atomic<unsigned> pool_turn{0}, high_priority_pool_turn{0};
  std::atomic<int> synchronizing{0};
  std::atomic<int> leasable{0};  // How many ids behind the pools have been handed out.
  std::array<bool, kMaxStreams> leased{};
  std::array<Priority, kMaxStreams> lease_priorities{};  // An id keeps that of its first lease.

  int id_count() const { return kFirstLeasedId + leasable.load(); }
  Priority priority_of(c10::StreamId id) const {
    if (id >= kFirstLeasedId) return lease_priorities[id];
    return id >= kFirstHighPriorityId ? Priority::kHigh : Priority::kNormal;
  }
};

std::array<StreamTable, kMaxDevices> tables;
std::mutex mutex;  // Guards creation and leases.

thread_local std::array<uint16_t, kMaxDevices> current_ids{};

c10::Stream make_stream(DeviceIndex index, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kNpu, index), id);
}

StreamTable& checked_table(c10::Stream stream) {
  if (stream.device_type() == kNpu) {
    StreamTable& table = tables[checked_index(stream.device_index())];
    if (stream.id() >= 0 && stream.id() < table.id_count()) return table;
  }
  raise(framework_error(Code::kValue, "Expected an NPU stream, but got ", stream,
                        ". Create one with torch.npu.Stream()."));
}

c10::Stream lease(DeviceIndex index, Priority priority) {
  StreamTable& table = tables[index];
  std::lock_guard lock(mutex);
  int id = kFirstLeasedId;
  for (; id < table.id_count(); ++id) {
    if (table.leased[id] || table.priority_of(id) != priority) continue;
    driver::Stream* stream = table.streams[id].load();
    if (stream == nullptr || stream->query()) break;
  }
  if (id == kMaxStreams) {
    raise(framework_error(Code::kUnavailable, "All ", kMaxStreams, " streams of npu:", int{index},
                          " are in use. Destroy process groups that are no longer needed, ",
                          "or wait for the futures of earlier operations."));
  }
  if (id == table.id_count()) ++table.leasable;
  table.leased[id] = true;
  table.lease_priorities[id] = priority;
  return make_stream(index, id);
}

// False if the deadline came first.
bool await_idle(c10::Stream stream, std::chrono::steady_clock::time_point deadline) {
  driver::Stream& target = driver_stream(stream);
  bool is_idle = target.query();
  if (!is_idle) {
    wait_until([&](driver::Timeout slice) {
      check_fault(stream.device_index());
      is_idle = target.synchronize(slice);
      return is_idle || std::chrono::steady_clock::now() >= deadline;
    });
  }
  check_fault(stream.device_index());
  return is_idle;
}

}  // namespace

c10::Stream default_stream(DeviceIndex index) {
  return make_stream(checked_index(index), 0);
}

c10::Stream pool_stream(DeviceIndex index, Priority priority) {
  index = checked_index(index);
  StreamTable& table = tables[index];
  const bool is_high = priority == Priority::kHigh;
  const unsigned turn = (is_high ? table.high_priority_pool_turn : table.pool_turn)++;
  const int first = is_high ? kFirstHighPriorityId : 1;
  return make_stream(index, first + turn % runtime_options().streams_per_device);
}

c10::Stream current_stream(DeviceIndex index) {
  index = checked_index(index);
  return make_stream(index, current_ids[index]);
}

c10::Stream exchange_stream(c10::Stream stream) {
  checked_table(stream);
  const c10::Stream previous = current_stream(stream.device_index());
  current_ids[previous.device_index()] = static_cast<uint16_t>(stream.id());
  return previous;
}

driver::Stream& driver_stream(c10::Stream stream) {
  check_not_forked();
  StreamTable& table = checked_table(stream);
  std::atomic<driver::Stream*>& slot = table.streams[stream.id()];
  if (driver::Stream* existing = slot.load()) return *existing;
  driver::Device& device = open_device(stream.device_index());
  std::lock_guard lock(mutex);
  if (slot.load() == nullptr) slot = device.create_stream(table.priority_of(stream.id())).release();
  return *slot.load();
}

std::optional<c10::Stream> find_stream(DeviceIndex index, const void* handle) {
  const StreamTable& table = tables[index];
  for (int id = 0; handle != nullptr && id < table.id_count(); ++id) {
    driver::Stream* stream = table.streams[id].load();
    if (stream != nullptr && stream->handle() == handle) return make_stream(index, id);
  }
  return std::nullopt;
}

void synchronize(c10::Stream stream, std::string_view cause) {
  wait_until_idle(stream);
  note_host_wait(stream, cause);
}

void wait_until_idle(c10::Stream stream) {
  await_idle(stream, std::chrono::steady_clock::time_point::max());
}

void note_host_wait(c10::Stream stream, std::string_view cause) {
  if (findings::FusedKernel::is_running()) return;
  if (findings::is_on()) findings::report({findings::Kind::kSynchronization, std::string(cause)});
  if (sanitizer::is_on()) sanitizer::host_waits(stream);
}

void synchronize_device(DeviceIndex index) {
  check_not_forked();
  index = checked_index(index);
  StreamTable& table = tables[index];
  ++table.synchronizing;
  const auto done = c10::make_scope_exit([&] { --table.synchronizing; });
  using Clock = std::chrono::steady_clock;
  const auto limit = runtime_options().device_sync_timeout;
  const auto deadline = limit ? Clock::now() + *limit : Clock::time_point::max();
  for (int id = 0; id < table.id_count(); ++id) {
    if (table.streams[id].load() == nullptr) continue;
    if (await_idle(make_stream(index, id), deadline)) {
      if (sanitizer::is_on()) sanitizer::host_waits(make_stream(index, id));
      continue;
    }
    raise(framework_error(Code::kTimeout, "npu:", int{index}, " is still busy after the ",
                          *limit / std::chrono::seconds(1),
                          " s that ACL_DEVICE_SYNC_TIMEOUT allows for synchronize()."));
  }
  if (findings::is_on())
    findings::report({findings::Kind::kSynchronization, "waiting for the device"});
}

bool is_synchronizing(DeviceIndex index) {
  return tables[index].synchronizing.load() > 0;
}

StreamLease::StreamLease(DeviceIndex index, Priority priority)
    : stream_(lease(checked_index(index), priority)) {}

StreamLease::~StreamLease() {
  if (in_bad_fork()) return;
  StreamCapture::leave(stream_);
  std::lock_guard lock(mutex);
  tables[stream_.device_index()].leased[stream_.id()] = false;
}

}  // namespace npu
