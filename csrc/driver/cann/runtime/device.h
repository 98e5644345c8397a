#pragma once

#include <map>
#include <mutex>
#include <set>

#include "driver/api/runtime.h"
#include "driver/cann/abi/acl.h"
#include "util/os.h"

namespace npu::cann {

// A communicator, as its device needs it. These may be called on any thread, and must not block.
class ErrorListener {
 public:
  // Whether a failed task may have been its own.
  virtual bool has_work() = 0;
  virtual void fail(const Error& error) = 0;

 protected:
  ~ErrorListener() = default;
};

class Device final : public driver::Device {
 public:
  Device(int index, bool saturates);
  ~Device() override;

  std::string name() const override { return name_; }
  driver::Properties properties() const override;
  bool can_access(const driver::Device& peer) const override;
  driver::MemoryInfo memory_info() const override;
  driver::MemoryRules memory_rules() const override {
    return {.padding = 32, .granularity = granularity_};
  }

  void* allocate(size_t bytes) override;
  void free(void* memory) override;
  void* reserve(size_t bytes) override;
  bool map(void* piece, size_t bytes) override;
  void unmap(void* piece) override;
  void release(void* range) override;
  void copy(void* destination, const void* source, size_t bytes, driver::CopyKind kind) override;

  std::unique_ptr<driver::Stream> create_stream(driver::Priority priority) override;
  std::unique_ptr<driver::Event> create_event(bool timing) override;

  std::string export_memory(void* memory, size_t bytes) override;
  void* import_memory(const std::string& key) override;
  void close_memory(const std::string& key) override;
  std::unique_ptr<driver::Event> create_shared_event() override;
  std::unique_ptr<driver::Event> import_event(const std::string& handle) override;

  void abort(const Error& reason) override;
  std::vector<driver::MemoryRange> bad_memory() override;
  void repair() override;
  driver::TestResult test_cores(driver::MemoryRange workspace) override;

  int index() const { return index_; }
  int physical_id() const { return physical_id_; }
  bool saturates() const { return saturates_; }
  // Makes this the calling thread's device, which the vendor needs before any call.
  void bind() const;
  // In a forked child, or after aclFinalize: destructors must leave the vendor's library alone.
  bool is_inherited() const;
  // For calls that need some device: an open one if there is any, else the one that was set at
  // the first such call, which is `preferred`.
  static void bind_any(int preferred);
  // It must be open.
  static Device& at(int index);

  // For a call that enqueues or awaits work. False if it met the failure of earlier work, which
  // then is in the Fault. Throws if the call itself was wrong.
  bool check(Library library, const char* call, int code);
  template <typename Call, typename... Arguments>
  bool run(const Call& call, Arguments... arguments) {
    bind();
    return check(Library::kRuntime, call.name(), call.unchecked(arguments...));
  }
  // Whether a failed task has stopped all streams.
  bool is_stopped() const { return is_stopped_.load(); }
  // Work from before the latest abort has gone.
  uint64_t abort_count() const { return aborts_.load(); }
  // Just before the device's abort. The vendor logs where its streams are stuck, while they are.
  void expect_abort();
  void expect_stream_abort() { expects_abort_ = true; }
  void forget_stream(Handle stream);

  void add_error_listener(ErrorListener& listener);
  void remove_error_listener(ErrorListener& listener);
  // HCCL takes one call at a time on a device, whatever the communicator.
  std::timed_mutex& hccl_mutex() { return hccl_mutex_; }

 private:
  void allow_copies_with(const Device& peer);
  void read_damage();
  void read_bad_memory();
  void free_unfreed();

  const int index_;  // CANN's.
  const int torch_index_;
  const int physical_id_;
  const Fd mark_;
  const bool saturates_;
  const int process_;
  const uint64_t serial_;
  Handle context_ = nullptr;
  std::string name_;
  size_t granularity_ = 2 << 20;
  std::atomic<bool> is_stopped_{false};
  std::atomic<uint64_t> aborts_{0};
  std::atomic<bool> expects_abort_{false};
  std::timed_mutex hccl_mutex_;

  std::mutex pieces_mutex_;
  std::map<void*, Handle> pieces_;
  std::vector<void*> unfreed_;  // Until the card runs again.

  std::mutex streams_mutex_;  // Held while they are asked.
  std::set<Handle> streams_;  // From create_stream(), so none is being captured.

  std::mutex listeners_mutex_;  // Held while they are called.
  std::vector<ErrorListener*> error_listeners_;

  std::mutex damage_mutex_;    // Held for a whole abort or repair.
  bool needs_repair_ = false;  // An abort has left the next two to be repaired.
  std::optional<ErrorInfo> damage_;
  std::vector<UceInfo> bad_memory_;
};

int32_t copy_code(driver::CopyKind kind);
// For the vendor's stress tests, whose whole library is optional.
bool is_installed(const Symbol& test);
driver::TestResult test_result(const Symbol& test, int code);

}  // namespace npu::cann
