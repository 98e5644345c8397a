#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "check.h"

namespace npu::test {

void check(bool holds, std::source_location where) {
  if (holds) return;
  std::fprintf(stderr, "%s:%u: check failed\n", where.file_name(), where.line());
  std::_Exit(1);
}

std::string error_of(const std::function<void()>& function) {
  try {
    function();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

}  // namespace npu::test

int main() {
  setenv("TORCH_NPU_HOST_MEMORY", "64MiB", 1);
  setenv("CANN_DOUBLE_MEMORY", "67108864", 1);
  setenv("CANN_DOUBLE_INJECT", "task:aclrtMemsetAsync=507053", 1);  // The driver never calls it.
  for (const char* name : {"TORCH_NPU_HOST_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"}) unsetenv(name);
  for (const auto& [name, test] : npu::test::all) {
    std::printf("%s\n", name);
    std::fflush(stdout);
    alarm(300);  // A hang is a failure.
    test();
  }
  std::printf("driver: %zu passed, 0 failed\n", npu::test::all.size());
}
