#include "util/thread.h"

#include <pthread.h>

#include <cstdio>

namespace npu {

bool run_guarded(const char* thread_name, const std::function<void()>& step) noexcept {
  try {
    step();
    return true;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "torch_npu: error on thread %s: %s\n", thread_name, error.what());
  } catch (...) {
    std::fprintf(stderr, "torch_npu: unknown error on thread %s.\n", thread_name);
  }
  return false;
}

std::thread start_thread(const char* name, std::function<void()> body) {
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    run_guarded(name, body);
  });
}

}  // namespace npu
