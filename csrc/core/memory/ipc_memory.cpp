#include "core/memory/ipc_memory.h"

#include <c10/util/ScopeExit.h>

#include <list>

#include "core/memory/allocator.h"
#include "core/memory/storage.h"
#include "core/runtime/errors.h"

namespace npu {
namespace {

// A segment under a driver's key, on either side.
struct KeyedSegment {
  driver::Device& device;
  const std::string key;
  std::byte* const data;

  ~KeyedSegment() {
    try {
      device.close_memory(key);
    } catch (const Error& error) {
      TORCH_WARN("Could not close shared NPU memory: ", error.what());
    }
  }
};

// The context of a shared storage's DataPtr. It outlives the storage for as long as it must.
struct SharedAllocation {
  SharedStorage handle;
  c10::DataPtr memory{};  // The sender's allocation; empty at a receiver.
  std::shared_ptr<IpcRefCounts> ref_counts{};
  std::shared_ptr<KeyedSegment> segment{};
  std::vector<Event> last_uses{};  // A receiver's queued work.

  std::byte* data() const { return segment->data + handle.offset; }
};

template <typename Key, typename Value>
std::shared_ptr<Value> find_or_create(std::map<Key, std::weak_ptr<Value>>& known, const Key& key,
                                      auto create) {
  if (std::shared_ptr<Value> value = known[key].lock()) return value;
  std::erase_if(known, [](const auto& entry) { return entry.second.expired(); });
  const std::shared_ptr<Value> value(create());
  known[key] = value;
  return value;
}

// Its mutex is never held while the allocator is called or a storage is dropped.
struct IpcState {
  using Identity = std::pair<FileAddress, uint64_t>;

  std::mutex mutex;
  std::shared_ptr<IpcRefCounts> own_ref_counts;
  std::map<FileAddress, std::weak_ptr<IpcRefCounts>> peer_ref_counts;
  std::map<std::byte*, std::weak_ptr<KeyedSegment>> exports;
  std::map<std::string, std::weak_ptr<KeyedSegment>> imports;
  std::map<Identity, std::pair<const SharedAllocation*, c10::weak_intrusive_ptr<c10::StorageImpl>>>
      storages;
  std::list<std::unique_ptr<SharedAllocation>> dropped;  // Their storages are gone.
  size_t shares_until_collection = 0;
};

IpcState& ipc_state() {
  static auto& instance = *new IpcState;  // Tensors may outlive static destructors.
  return instance;
}

IpcState::Identity identity_of(const SharedStorage& shared) {
  return {shared.ref_counts, shared.entry.serial};
}

// Needs the mutex. Leaves only the sender's allocation to be freed.
bool try_to_end(SharedAllocation& share) {
  const IpcRefCounts::Entry entry = share.handle.entry;
  if (share.memory ? !share.ref_counts->try_close(entry)
                   : !std::ranges::all_of(share.last_uses, &Event::query)) {
    return false;
  }
  share.segment = nullptr;  // A card wants importers to close before the exporter can.
  if (!share.memory) share.ref_counts->release(entry);
  share.ref_counts = nullptr;
  return true;
}

void drop_share(void* context) {
  if (in_bad_fork()) return;
  std::unique_ptr<SharedAllocation> share(static_cast<SharedAllocation*>(context));
  if (!share->memory) {
    std::vector<c10::Stream> streams = allocator().unwatch(share->data());
    streams.push_back(current_stream(static_cast<DeviceIndex>(share->handle.device)));
    for (c10::Stream stream : streams) {
      if (!driver_stream(stream).query()) share->last_uses.emplace_back(stream);
    }
  }
  IpcState& state = ipc_state();
  std::lock_guard lock(state.mutex);
  const auto known = state.storages.find(identity_of(share->handle));
  if (known != state.storages.end() && known->second.first == share.get()) {
    state.storages.erase(known);
  }
  if (!try_to_end(*share)) state.dropped.push_back(std::move(share));
}

SharedAllocation* share_of(const c10::Storage& storage) {
  return storage.data_ptr().cast_context<SharedAllocation>(drop_share);
}

// Needs the mutex.
void attach(std::unique_ptr<SharedAllocation> share, const c10::Storage& storage) {
  const auto entry = std::pair(share.get(), storage.getWeakStorageImpl());
  ipc_state().storages.insert_or_assign(identity_of(share->handle), entry);
  void* data = share->data();
  storage.set_data_ptr_noswap({data, share.release(), drop_share, storage.device()});
}

// Needs the mutex.
void start_sharing(const c10::Storage& storage, const Allocator::Placement& placement,
                   driver::Device& device) {
  IpcState& state = ipc_state();
  if (placement.is_expandable && !device.memory_rules().can_export_ranges) {
    throw framework_error(Code::kNotSupported,
                          "This driver cannot share a tensor in an expandable segment. Make the "
                          "tensor while the allocator has expandable_segments:False.");
  }
  if (!state.own_ref_counts) state.own_ref_counts = std::make_shared<IpcRefCounts>();
  auto segment = find_or_create(state.exports, placement.segment, [&] {
    return new KeyedSegment{device, device.export_memory(placement.segment, placement.segment_size),
                            placement.segment};
  });
  const uint64_t offset = static_cast<const std::byte*>(storage.data()) - placement.segment;
  const SharedStorage handle{state.own_ref_counts->address(),
                             state.own_ref_counts->open(),
                             segment->key,
                             offset,
                             storage.nbytes(),
                             storage.device().index()};
  attach(
      std::make_unique<SharedAllocation>(SharedAllocation{
          handle, std::move(storage.mutable_data_ptr()), state.own_ref_counts, std::move(segment)}),
      storage);
}

void check_same_device(const KeyedSegment& segment, const SharedStorage& shared) {
  if (&segment.device == &open_device(static_cast<DeviceIndex>(shared.device))) return;
  throw framework_error(Code::kValue, "A shared tensor cannot be received on npu:", shared.device,
                        ", since this process has its memory on another device already. Use one ",
                        "index for all that comes from one card.");
}

// Needs the mutex.
std::unique_ptr<SharedAllocation> open_share(const SharedStorage& shared, driver::Device& device) {
  IpcState& state = ipc_state();
  auto share = std::make_unique<SharedAllocation>(SharedAllocation{shared});
  share->ref_counts = find_or_create(state.peer_ref_counts, shared.ref_counts,
                                     [&] { return new IpcRefCounts(shared.ref_counts); });
  if (!share->ref_counts->hold(shared.entry)) {
    throw framework_error(Code::kNotFound,
                          "The sender has freed this shared tensor, because its message was "
                          "received before. Send the tensor once for each receiver.");
  }
  auto undo = c10::make_scope_exit(
      [&ref_counts = *share->ref_counts, &shared] { ref_counts.release(shared.entry); });
  if (state.own_ref_counts && state.own_ref_counts->address() == shared.ref_counts) {
    for (const auto& [start, exported] : state.exports) {
      const auto segment = exported.lock();
      if (segment && segment->key == shared.key) share->segment = segment;
    }
  }
  if (!share->segment) {
    share->segment = find_or_create(state.imports, shared.key, [&] {
      return new KeyedSegment{device, shared.key,
                              static_cast<std::byte*>(device.import_memory(shared.key))};
    });
  }
  check_same_device(*share->segment, shared);
  undo.release();
  share->ref_counts->count_received(shared.entry);
  return share;
}

// Looking at n dropped shares once in n calls keeps a long queue from costing quadratic time.
void collect_now_and_then() {
  allocator().set_collector(collect_shared_memory);
  IpcState& state = ipc_state();
  {
    std::lock_guard lock(state.mutex);
    if (state.shares_until_collection > 0 && --state.shares_until_collection > 0) return;
  }
  collect_shared_memory();
}

}  // namespace

SharedStorage share_storage(const c10::Storage& storage) {
  driver::Device& device = open_device(storage.device().index());
  collect_now_and_then();
  prepare_for_writing(storage);
  const auto placement = allocator().locate(storage.data());
  if (placement) synchronize(placement->stream);
  synchronize(current_stream(storage.device().index()));

  std::lock_guard lock(ipc_state().mutex);
  if (share_of(storage) == nullptr) {
    if (!placement) {
      raise(framework_error(Code::kNotSupported,
                            "Only memory that the NPU allocator handed out can be shared with "
                            "another process. Send a clone() of this tensor."));
    }
    with_torch_errors([&] { start_sharing(storage, *placement, device); });
  }
  const SharedAllocation& share = *share_of(storage);
  share.ref_counts->count_sent(share.handle.entry);
  return share.handle;
}

c10::Storage receive_storage(const SharedStorage& shared) {
  const DeviceIndex index = checked_index(shared.device);
  driver::Device& device = open_device(index);
  collect_now_and_then();
  IpcState& state = ipc_state();
  c10::Storage storage;
  std::unique_lock lock(state.mutex);
  if (const auto known = state.storages.find(identity_of(shared)); known != state.storages.end()) {
    storage = known->second.second.lock();
    if (storage) {
      with_torch_errors([&] { check_same_device(*known->second.first->segment, shared); });
      known->second.first->ref_counts->count_received(shared.entry);
      return storage;
    }
  }
  auto share = with_torch_errors([&] { return open_share(shared, device); });
  void* data = share->data();
  storage = c10::Storage(c10::Storage::use_byte_size_t(), shared.bytes,
                         c10::DataPtr(nullptr, c10::Device(kNpu, index)), &allocator(),
                         /*resizable=*/false);
  attach(std::move(share), storage);
  lock.unlock();
  allocator().watch(data, current_stream(index));
  return storage;
}

void decline_storage(const FileAddress& address, IpcRefCounts::Entry entry) {
  check_not_forked();
  IpcState& state = ipc_state();
  std::lock_guard lock(state.mutex);
  with_torch_errors([&] {
    const auto ref_counts =
        find_or_create(state.peer_ref_counts, address, [&] { return new IpcRefCounts(address); });
    if (!ref_counts->hold(entry)) return;
    ref_counts->count_received(entry);
    ref_counts->release(entry);
  });
}

void collect_shared_memory() {
  if (in_bad_fork()) return;
  IpcState& state = ipc_state();
  std::list<std::unique_ptr<SharedAllocation>>
      ended;  // Outlasts the lock, because it frees memory.
  std::lock_guard lock(state.mutex);
  for (auto entry = state.dropped.begin(); entry != state.dropped.end();) {
    const auto share = entry++;
    if (try_to_end(**share)) ended.splice(ended.end(), state.dropped, share);
  }
  state.shares_until_collection = state.dropped.size();
}

}  // namespace npu
