// How work on a device gets into a profiler's trace. While none records, a call costs one load.
// Nothing here throws: what cannot be timed is counted as dropped.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <string_view>

#include "driver/api/communicator.h"

namespace npu::trace {

using Time = driver::Timeout;  // On the steady clock.
// Keys, and values as JSON.
using Details = std::vector<std::pair<const char*, std::string>>;

enum class Work : uint8_t {
  kHostKernel,    // Runs on this thread within the scope. "aten::mm" shows as "host::mm".
  kBlockingCopy,  // The same, under its plain name.
  kKernel,        // These are enqueued within the scope, and timed by events on the stream.
  kCopy,
  kRange,  // Around other work. It may end on another thread.
};

extern std::atomic<bool> is_recording;

inline bool is_on() {
  return is_recording.load(std::memory_order_relaxed);
}

class Scope {
 public:
  Scope(Work work, std::string_view name, c10::Stream stream, size_t bytes = 0) {
    if (is_on()) [[unlikely]]
      begin(work, name, stream, bytes);
  }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() {
    if (open_ != nullptr) [[unlikely]]
      end();
  }

 private:
  struct Open;

  void begin(Work work, std::string_view name, c10::Stream stream, size_t bytes) noexcept;
  void end() noexcept;

  Open* open_ = nullptr;  // Owned. A plain pointer, so that the idle case is inline.
};

struct Collective {
  std::string name;
  Details details;
  Time called_at;
  std::shared_ptr<driver::LaunchStatus> status;
  // The trace describes each group once, as a JSON object, under the number that `details` cite.
  int group;
  std::function<std::string()> describe_group;
};

// Once it is on its stream.
void add(Collective collective, c10::Stream stream) noexcept;

// As a JSON string.
std::string in_quotes(std::string_view text);

// Hands the device to torch.profiler, and to the older torch.autograd.profiler.
void register_with_kineto();
void register_stubs();

}  // namespace npu::trace
