// What `torch-npu check` collects. Each process logs to a file of its own in TORCH_NPU_CHECK_DIR as
// things happen, so a killed rank loses nothing. torch_npu/_check/log.py reads those files.
//
// Threads: any. Its one mutex is taken last.
#pragma once

#include <atomic>

#include "core/check/call_stack.h"
#include "util/error.h"

namespace npu::findings {

enum class Kind { kRace, kRefused, kFallback, kSynchronization, kFloat64 };

struct Finding {
  Kind kind;
  std::string subject;  // Tells it from others with the same stack: an operator's name, or a copy.
  std::string text{};
  std::string remedy{};
  const CallStack* earlier = nullptr;  // The other side of a race.
};

extern std::atomic<bool> is_started;
// Whether findings are collected. The program then goes on past them.
inline bool is_on() {
  return is_started.load(std::memory_order_relaxed);
}

bool is_wanted();
// Once, before the first device is opened.
void start();

void report(const Finding& finding, const CallStack* stack = current_call_stack());
// Strict mode's error, whose last sentence is the remedy.
void report_refusal(const std::string& message, const CallStack* stack = current_call_stack());

// While one lives, this thread runs ATen's operators in place of a card's one fused kernel, so
// what they would cost is no finding, and their waits order nothing.
class FusedKernel {
 public:
  FusedKernel() { ++depth_; }
  FusedKernel(const FusedKernel&) = delete;
  FusedKernel& operator=(const FusedKernel&) = delete;
  ~FusedKernel() { --depth_; }

  static bool is_running() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

// For each kernel. The first one after a backward pass begins a step.
void count_step();
void note_rank(int rank);
void note_allocated(int device, int64_t bytes);

}  // namespace npu::findings
