// How all our threads start. docs/design/threads.md lists them.
#pragma once

#include <functional>
#include <thread>

namespace npu {

// False if `step` has thrown, which is then reported on stderr and goes no further.
bool run_guarded(const char* thread_name, const std::function<void()>& step) noexcept;

// A named thread whose exception cannot end the process. One with a loop guards each turn itself.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace npu
