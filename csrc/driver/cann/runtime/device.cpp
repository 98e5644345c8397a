// A card and its memory. device_health.cpp has what concerns its failures.
#include "driver/cann/runtime/device.h"

#include <unistd.h>
#include <utility>

#include "driver/api/occupancy.h"
#include "driver/cann/runtime/installation.h"
#include "driver/cann/runtime/stream.h"
#include "util/round_up.h"

namespace npu::cann {
namespace {

constexpr size_t kLargestAllocation = size_t{1} << 47;

std::atomic<uint64_t> devices_opened{0};
thread_local uint64_t bound_serial = 0;
std::mutex open_mutex;

std::map<int, Device*>& open_devices() {
  static auto& devices = *new std::map<int, Device*>;
  return devices;
}

int physical_id_of(int index) {
  const auto ids = settings::visible_devices(INT16_MAX).physical_ids;
  return index < std::ssize(ids) ? ids[index] : index;
}

// CANN numbers the visible cards in ascending order, whatever ours is.
int cann_index_of(int index) {
  const auto ids = settings::visible_devices(INT16_MAX).physical_ids;
  if (index >= std::ssize(ids)) return index;
  return static_cast<int>(std::ranges::count_if(ids, [&](int id) { return id < ids[index]; }));
}

template <typename Call, typename... Arguments>
bool finds_memory(const Call& call, Arguments... arguments) {
  const int code = call.unchecked(arguments...);
  if (code == 0) return true;
  const Error error =
      vendor_error(Library::kRuntime, call.name(), code);  // Clears the vendor's text.
  return is_out_of_memory(code) ? false : throw error;
}

}  // namespace

int32_t copy_code(driver::CopyKind kind) {
  return kind == driver::CopyKind::kHostToDevice   ? kCopyHostToDevice
         : kind == driver::CopyKind::kDeviceToHost ? kCopyDeviceToHost
                                                   : kCopyDeviceToDevice;
}

Device::Device(int index, bool saturates)
    : index_(cann_index_of(index)),
      torch_index_(index),
      physical_id_(physical_id_of(index)),
      mark_(mark_as_held("cann", physical_id_)),
      saturates_(saturates),
      process_(getpid()),
      serial_(++devices_opened) {
  aclrtSetDevice(index_);
  bound_serial = serial_;
  aclrtGetCurrentContext(&context_);
  const char* chip = aclrtGetSocName.unchecked();
  name_ = chip == nullptr ? "Ascend" : chip;
  if (saturates) aclrtSetDeviceSatMode(kSaturation);
  PhysicalMemory memory{.device = static_cast<uint32_t>(index_)};
  size_t smallest = 0;
  if (aclrtMemGetAllocationGranularity.exists() &&
      aclrtMemGetAllocationGranularity.unchecked(&memory, kMinimumGranularity, &smallest) == 0) {
    granularity_ = std::max(granularity_, smallest);
  }
  const std::lock_guard lock(open_mutex);
  for (const auto& [number, other] : open_devices()) {
    other->allow_copies_with(*this);
    allow_copies_with(*other);
  }
  open_devices()[index] = this;
}

Device::~Device() {
  const std::lock_guard lock(open_mutex);
  open_devices().erase(torch_index_);
  if (!is_inherited()) aclrtResetDevice.unchecked(index_);
  bound_serial = 0;
}

Device& Device::at(int index) {
  const std::lock_guard lock(open_mutex);
  return *open_devices().at(index);
}

void Device::bind_any(int preferred) {
  const std::lock_guard lock(open_mutex);
  if (!open_devices().empty()) return open_devices().begin()->second->bind();
  start_runtime();
  static std::optional<int> held;
  const int chosen = held ? *held : cann_index_of(preferred);
  aclrtSetDevice(chosen);
  held = chosen;
}

void Device::bind() const {
  if (bound_serial == serial_) return;
  aclrtSetCurrentContext(context_);
  bound_serial = serial_;
}

bool Device::is_inherited() const {
  return getpid() != process_ || has_runtime_stopped();
}

driver::Properties Device::properties() const {
  bind();
  const auto read = [&](DeviceAttribute attribute) {
    int64_t value = 0;
    aclrtGetDeviceInfo.exists() ? aclrtGetDeviceInfo(index_, attribute.info, &value)
                                : aclGetDeviceCapability(index_, attribute.capability, &value);
    return value;
  };
  return {.cube_cores = read(kCubeCoreCount),
          .vector_cores = read(kVectorCoreCount),
          .l2_bytes = read(kL2Bytes),
          .uuid = ""};
}

bool Device::can_access(const driver::Device& peer) const {
  const int other = static_cast<const Device&>(peer).index_;
  int32_t can = 0;
  bind();
  if (other != index_) aclrtDeviceCanAccessPeer(&can, index_, other);
  return can != 0;
}

void Device::allow_copies_with(const Device& peer) {
  // Where that is not possible, a copy between the two gets the vendor's error.
  if (can_access(peer)) aclrtDeviceEnablePeerAccess.unchecked(peer.index_, 0);
}

driver::MemoryInfo Device::memory_info() const {
  driver::MemoryInfo info{};
  bind();
  aclrtGetMemInfo(kHbm, &info.free, &info.total);
  return info;
}

void* Device::allocate(size_t bytes) {
  void* memory = nullptr;
  bind();
  return bytes <= kLargestAllocation &&
                 finds_memory(aclrtMallocAlign32, &memory, bytes, kHugePagesFirst)
             ? memory
             : nullptr;
}

void Device::free(void* memory) {
  // The streams of a stopped card pass for idle, but hold their work until the abort.
  if (const std::lock_guard lock(pieces_mutex_); is_stopped_) return unfreed_.push_back(memory);
  bind();
  aclrtFree(memory);
}

void Device::free_unfreed() {
  const std::lock_guard lock(pieces_mutex_);
  for (void* memory : std::exchange(unfreed_, {})) aclrtFree(memory);
}

void* Device::reserve(size_t bytes) {
  void* range = nullptr;
  bind();
  const bool is_found =
      bytes <= kLargestAllocation &&
      finds_memory(aclrtReserveMemAddress, &range, round_up(bytes, granularity_), 0, nullptr, 0);
  return is_found ? range : nullptr;
}

bool Device::map(void* piece, size_t bytes) {
  const PhysicalMemory kind{.device = static_cast<uint32_t>(index_)};
  Handle memory = nullptr;
  bind();
  if (!finds_memory(aclrtMallocPhysical, &memory, bytes, &kind, 0)) return false;
  try {
    aclrtMapMem(piece, bytes, 0, memory, 0);
  } catch (const Error&) {
    aclrtFreePhysical.unchecked(memory);
    throw;
  }
  const std::lock_guard lock(pieces_mutex_);
  pieces_.emplace(piece, memory);
  return true;
}

void Device::unmap(void* piece) {
  bind();
  aclrtUnmapMem(piece);
  const std::lock_guard lock(pieces_mutex_);
  if (const auto entry = pieces_.extract(piece)) aclrtFreePhysical(entry.mapped());
}

void Device::release(void* range) {
  bind();
  aclrtReleaseMemAddress(range);
}

void Device::copy(void* destination, const void* source, size_t bytes, driver::CopyKind kind) {
  if (bytes > 0 && !run(aclrtMemcpy, destination, bytes, source, bytes, copy_code(kind)))
    fault().check();
}

std::unique_ptr<driver::Stream> Device::create_stream(driver::Priority priority) {
  auto stream = std::make_unique<Stream>(*this, priority);
  const std::lock_guard lock(streams_mutex_);
  streams_.insert(stream->handle());
  return stream;
}

void Device::forget_stream(Handle stream) {
  const std::lock_guard lock(streams_mutex_);
  streams_.erase(stream);
}

void Device::expect_abort() {
  expects_abort_ = true;
  if (is_stopped_) return;
  bind();
  const std::lock_guard lock(streams_mutex_);
  // One wait that expires covers all streams.
  for (Handle stream : streams_) {
    if (aclrtSynchronizeStreamWithTimeout.unchecked(stream, 1) != 0) break;
  }
  aclGetRecentErrMsg.unchecked();  // Or it would turn up in a later error.
}

std::unique_ptr<driver::Event> Device::create_event(bool timing) {
  return std::make_unique<Event>(*this, timing ? Event::kTimed : Event::kPlain);
}

std::string Device::export_memory(void* memory, size_t bytes) {
  char key[65] = {};
  bind();
  // Whoever learns the key may import it: the importer's pid is not known in advance.
  aclrtIpcMemGetExportKey(memory, bytes, key, sizeof(key), /*flags=*/1);
  return key;
}

void* Device::import_memory(const std::string& key) {
  void* memory = nullptr;
  bind();
  aclrtIpcMemImportByKey(&memory, key.c_str(), /*flags=*/1);
  return memory;
}

void Device::close_memory(const std::string& key) {
  bind();
  aclrtIpcMemClose(key.c_str());
}

std::unique_ptr<driver::Event> Device::create_shared_event() {
  return std::make_unique<Event>(*this, Event::kShared);
}

std::unique_ptr<driver::Event> Device::import_event(const std::string& handle) {
  return std::make_unique<Event>(*this, handle);
}

}  // namespace npu::cann
