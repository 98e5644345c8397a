#include "core/check/sanitizer.h"

#include <pthread.h>

#include <deque>
#include <mutex>

#include "core/check/race_report.h"

namespace npu::sanitizer {
namespace {

// NumPy and C extensions write past the dispatcher, so an upload's source is compared afterwards.
struct WatchedSource {
  static size_t hash_of(const Extent& extent) {
    const auto* first = reinterpret_cast<const char*>(extent.first_byte());
    return std::hash<std::string_view>()({first, extent.end() - extent.begin});
  }

  AccessPointer copy;
  size_t hash = hash_of(copy->operand.extent);
};

struct State {
  size_t index_of(c10::Stream stream) {
    const auto [entry, is_new] = indices.emplace(stream, clocks.size());
    if (is_new) clocks.emplace_back().advance(entry->second);
    return entry->second;
  }

  VectorClock snapshot(c10::Stream stream) {
    const size_t index = index_of(stream);
    VectorClock now = clocks[index];
    clocks[index].advance(index);
    return now;
  }

  // Stops watching the sources that `is_due` accepts. Gives the copy of one that has changed.
  AccessPointer take_changed_source(c10::function_ref<bool(const AccessRecord&)> is_due) {
    AccessPointer changed;
    std::erase_if(watched, [&](const WatchedSource& source) {
      if (!is_due(*source.copy)) return false;
      if (source.hash != source.hash_of(source.copy->operand.extent)) changed = source.copy;
      return true;
    });
    return changed;
  }

  // Gives an earlier upload whose source has changed.
  AccessPointer watch(const AccessPointer& copy, bool is_settled) {
    AccessPointer changed = take_changed_source([&](const AccessRecord& earlier) {
      return earlier.operand.extent == copy->operand.extent ||
             (copy->operand.is_written && earlier.operand.extent.overlaps(copy->operand.extent));
    });
    if (!copy->operand.is_written && is_settled) watched.push_back({copy});
    return changed;
  }

  AccessPointer join_host(const VectorClock& mark) {
    host.join(mark);
    return take_changed_source([&](const AccessRecord& copy) { return host.is_after(copy.epoch); });
  }

  std::mutex mutex;
  std::unordered_map<c10::Stream, size_t> indices;
  std::deque<VectorClock> clocks;  // By those indices. They leave out what `host` knows.
  VectorClock host;
  AccessHistory history;
  std::vector<WatchedSource> watched;
};

void (*install_host_checks)() = [] {};

State& state() {
  static auto& instance = *new State;  // Tensors may outlive static destructors.
  return instance;
}

void report_changed_source(const AccessPointer& copy) {
  const Operation host{"Before this call, code outside PyTorch such as NumPy", std::nullopt,
                       current_call_stack()};
  report_race(host, {copy->operand.extent, true, "memory"}, {copy});
}

}  // namespace

std::atomic<bool> is_started{false};

void set_host_checks(void (*install)()) {
  install_host_checks = install;
}

void start() {
  if (is_on()) return;
  install_host_checks();
  pthread_atfork(nullptr, nullptr, [] { is_started = false; });
  is_started = true;
}

void record(c10::Stream stream, VectorClock& event) {
  const std::lock_guard lock(state().mutex);
  event = state().snapshot(stream);
}

void stream_waits(c10::Stream stream, const VectorClock& event) {
  const std::lock_guard lock(state().mutex);
  state().clocks[state().index_of(stream)].join(event);
}

void host_waits(const VectorClock& event) {
  std::unique_lock lock(state().mutex);
  const AccessPointer changed = state().join_host(event);
  lock.unlock();
  if (changed) report_changed_source(changed);
}

void host_waits(c10::Stream stream) {
  VectorClock event;
  record(stream, event);
  host_waits(event);
}

void forget_work(c10::Stream stream) {
  const std::lock_guard lock(state().mutex);
  state().join_host(state().snapshot(stream));
}

void forget_all_work() {
  const std::lock_guard lock(state().mutex);
  for (const auto& [stream, index] : state().indices) state().join_host(state().snapshot(stream));
}

void note_allocation(const void* data, size_t bytes, c10::Stream stream, const void* pool) {
  const std::lock_guard lock(state().mutex);
  const VectorClock& clock = state().clocks[state().index_of(stream)];
  state().history.allocate(data, bytes, stream, pool, [&](Epoch epoch) {
    return clock.is_after(epoch) || state().host.is_after(epoch);
  });
}

void note_free(const void* data, std::span<const c10::Stream> recorded) {
  const std::lock_guard lock(state().mutex);
  state().history.free(data, [&](Epoch epoch) {
    return state().host.is_after(epoch) || std::ranges::any_of(recorded, [&](c10::Stream stream) {
             return state().clocks[state().index_of(stream)].is_after(epoch);
           });
  });
}

void note_pinned(const c10::Storage& storage) {
  const std::lock_guard lock(state().mutex);
  state().history.allocate_pinned(storage.data(), storage.nbytes());
}

void note_pinned_free(const void* data, size_t bytes) {
  const Extent memory = Extent::of_bytes(data, bytes);
  const std::lock_guard lock(state().mutex);
  state().history.free_pinned(memory);
  std::erase_if(state().watched, [&](const WatchedSource& each) {
    return memory.overlaps(each.copy->operand.extent);
  });
}

bool is_pinned(const c10::Storage& storage) {
  const void* data = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  const std::lock_guard lock(state().mutex);
  return state().history.is_pinned(data);
}

void add_operand(std::vector<Operand>& operands, const at::Tensor& tensor, bool is_written,
                 std::string_view name) {
  if (auto extent = Extent::on_any_device(tensor)) {
    operands.push_back({std::move(*extent), is_written, std::string(name)});
  }
}

void check(const Operation& operation, std::span<const Operand> operands) {
  State& all = state();
  std::unique_lock lock(all.mutex);
  const size_t index = operation.stream ? all.index_of(*operation.stream) : 0;
  const auto host_knows = [&](Epoch epoch) { return all.host.is_after(epoch); };
  const auto has_ended = [&](Epoch epoch) {
    return host_knows(epoch) || (operation.stream && all.clocks[index].is_after(epoch));
  };
  bool is_reported = false;
  for (const Operand& operand : operands) {
    const auto conflict = all.history.find_conflict(operand, has_ended);
    if (!conflict) continue;
    lock.unlock();
    report_race(operation, operand, *conflict);
    lock.lock();
    is_reported = true;
    break;
  }
  AccessPointer changed;
  for (const Operand& operand : operands) {
    // All that is queued later comes after the host's access, so that needs no record.
    const auto access = std::make_shared<const AccessRecord>(
        AccessRecord{operation, operand, operation.stream ? all.clocks[index].of(index) : Epoch{}});
    if (all.history.is_pinned(operand.extent.first_byte()) &&
        (operation.stream || operand.is_written)) {
      // A download that is under way may change the memory by rights.
      const bool is_settled = !all.history.find_conflict(operand, host_knows);
      if (AccessPointer found = all.watch(access, is_settled)) changed = found;
    }
    if (operation.stream) all.history.add(access, host_knows);
  }
  lock.unlock();
  if (changed && !is_reported) report_changed_source(changed);
}

}  // namespace npu::sanitizer
