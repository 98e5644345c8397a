#include "driver/host/runtime/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

namespace npu::host {
namespace {

struct Ticks {
  int64_t idle = 0;
  int64_t all = 0;
};

Ticks read_ticks() {
  constexpr int kColumns = 8, kIdle = 3, kAwaitingDisk = 4;
  std::ifstream file("/proc/stat");
  std::string label;
  file >> label;
  Ticks ticks;
  for (int column = 0; column < kColumns; ++column) {
    int64_t count = 0;
    if (!(file >> count)) throw system_error("read /proc/stat");
    ticks.all += count;
    if (column == kIdle || column == kAwaitingDisk) ticks.idle += count;
  }
  return ticks;
}

// The kernel's id of this boot, with the device's id as its last two digits.
std::string uuid_of(int physical_id) {
  std::string uuid;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> uuid;
  if (uuid.size() < 2) return "";
  constexpr const char* kDigits = "0123456789abcdef";
  return uuid.substr(0, uuid.size() - 2) + kDigits[physical_id / 16] + kDigits[physical_id % 16];
}

}  // namespace

driver::Properties machine_properties(int physical_id) {
  cpu_set_t allowed;
  const int64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                            ? CPU_COUNT(&allowed)
                            : sysconf(_SC_NPROCESSORS_ONLN);
  int64_t l2_bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE  // Only glibc has it.
  l2_bytes = std::max<int64_t>(0, sysconf(_SC_LEVEL2_CACHE_SIZE));
#endif
  return {cores, cores, l2_bytes, uuid_of(physical_id)};
}

int machine_utilization() {
  const Ticks before = read_ticks();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  const Ticks after = read_ticks();
  const int64_t all = after.all - before.all, busy = all - (after.idle - before.idle);
  return all > 0 ? static_cast<int>(std::clamp<int64_t>(100 * busy / all, 0, 100)) : 0;
}

}  // namespace npu::host
