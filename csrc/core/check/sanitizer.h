// TORCH_NPU_SANITIZER: finds accesses that a card would leave unordered. It follows the order that
// the program has asked for, with a vector clock for each stream and one for the host, and takes no
// notice of what has happened to end already. Call these only if is_on().
//
// Threads: any. All share the host's clock, since their own synchronisation cannot be seen. Its one
// mutex is taken last. The functions that can report a race may take the GIL, and throw.
#pragma once

#include <atomic>
#include <span>

#include "core/check/access_history.h"

namespace npu::sanitizer {

extern std::atomic<bool> is_started;
inline bool is_on() {
  return is_started.load(std::memory_order_relaxed);
}

// What start() calls so that the CPU's operators report to check().
void set_host_checks(void (*install)());
// Once, before the first device is opened.
void start();

// For events. Only these functions touch an event's clock, since threads may share it.
void record(c10::Stream stream, VectorClock& event);
void stream_waits(c10::Stream stream, const VectorClock& event);
// The program knows that the work so far has ended. These can report a race.
void host_waits(const VectorClock& event);
void host_waits(c10::Stream stream);
// As that, for work that was given up. It reports nothing.
void forget_work(c10::Stream stream);
void forget_all_work();

void note_allocation(const void* data, size_t bytes, c10::Stream stream, const void* pool);
// The allocator holds the memory back until the `recorded` streams have caught up.
void note_free(const void* data, std::span<const c10::Stream> recorded);
// Before check(), for a copy that does not block.
void note_pinned(const c10::Storage& storage);
// Whoever frees it has seen to it that it outlasts its copies.
void note_pinned_free(const void* data, size_t bytes);

// Adds nothing for a tensor without memory.
void add_operand(std::vector<Operand>& operands, const at::Tensor& tensor, bool is_written,
                 std::string_view name);
// Reports the first operand that races with an earlier access.
void check(const Operation& operation, std::span<const Operand> operands);
// Whether the host must check its own accesses to this memory.
bool is_pinned(const c10::Storage& storage);

// While one lives, this thread's work is part of an operation that has been checked as a whole.
class Unchecked {
 public:
  Unchecked() { ++depth_; }
  Unchecked(const Unchecked&) = delete;
  Unchecked& operator=(const Unchecked&) = delete;
  ~Unchecked() { --depth_; }

  static bool applies() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

inline bool checks_this_thread() {
  return is_on() && !Unchecked::applies();
}

}  // namespace npu::sanitizer
