#pragma once

#include "driver/api/occupancy.h"
#include "driver/api/runtime.h"
#include "driver/host/runtime/arena.h"
#include "driver/host/runtime/machine.h"
#include "driver/host/runtime/shared_event.h"

namespace npu::host {

class Group;

class Device final : public driver::Device {
 public:
  Device(int physical_id, size_t capacity) : physical_id_(physical_id), arena_(capacity) {}

  std::string name() const override { return "Host CPU"; }
  driver::Properties properties() const override { return machine_properties(physical_id_); }
  int utilization() const override { return machine_utilization(); }
  bool can_access(const driver::Device& peer) const override { return &peer != this; }
  driver::MemoryInfo memory_info() const override {
    return {.free = arena_.capacity() - arena_.mapped(), .total = arena_.capacity()};
  }
  driver::MemoryRules memory_rules() const override {
    return {.padding = 0,
            .granularity = Arena::kGranularity,
            .can_export_ranges = true,
            .usual_piece = Arena::kGranularity};
  }

  void* allocate(size_t bytes) override { return arena_.allocate(bytes); }
  void free(void* memory) override;

  void* reserve(size_t bytes) override { return arena_.reserve(bytes); }
  bool map(void* piece, size_t bytes) override { return arena_.map(piece, bytes); }
  void unmap(void* piece) override { arena_.unmap(piece); }
  void release(void* range) override { arena_.release(range); }

  void copy(void* destination, const void* source, size_t bytes, driver::CopyKind) override;

  // Each stream has a thread, so none waits for its turn.
  std::unique_ptr<driver::Stream> create_stream(driver::Priority) override;
  std::unique_ptr<driver::Event> create_event(bool timing) override;

  std::string export_memory(void* memory, size_t bytes) override {
    return arena_.export_memory(memory, bytes);
  }
  void* import_memory(const std::string& key) override { return arena_.import_memory(key); }
  void close_memory(const std::string& key) override { arena_.close_memory(key); }
  std::unique_ptr<driver::Event> create_shared_event() override {
    return host::create_shared_event(fault());
  }
  std::unique_ptr<driver::Event> import_event(const std::string& handle) override {
    return host::import_event(handle, fault());
  }

  // Recovery, in device_recovery.cpp.

  std::vector<driver::MemoryRange> bad_memory() override;
  void abort(const Error& reason) override;
  void repair() override;
  // An uncorrectable memory error: the bytes are lost, and the device fails until it is repaired.
  void lose_memory(driver::MemoryRange range);
  // An abort fails it.
  void add_error_listener(std::weak_ptr<Group> group);

  int physical_id() const { return physical_id_; }
  Arena& arena() { return arena_; }

 private:
  const int physical_id_;
  const Fd mark_ = mark_as_held("host", physical_id_);
  Arena arena_;

  std::mutex recovery_mutex_;  // Guards the rest.
  std::vector<std::weak_ptr<Group>> error_listeners_;
  std::vector<driver::MemoryRange> bad_memory_;
  bool needs_abort_ = false;
};

}  // namespace npu::host
