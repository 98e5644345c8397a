// A launcher sends SIGTERM to the survivors as soon as one rank dies, which would end them before
// they could say why. Where SIGTERM would have ended the process, this puts that off for one second
// at most. A script that handles SIGTERM itself is left alone.
#pragma once

#include <atomic>
#include <cstdint>

namespace npu::watchdog {

// Only one in a process takes effect.
class DeferredTermination {
 public:
  // On the signal, sets `flag` and writes to the eventfd `wake`. Both must outlive this.
  DeferredTermination(std::atomic<uint32_t>& flag, int wake);
  DeferredTermination(const DeferredTermination&) = delete;
  ~DeferredTermination();

 private:
  bool is_installed_ = false;
};

// Ends the process if a signal has been put off.
void resume_termination();

}  // namespace npu::watchdog
