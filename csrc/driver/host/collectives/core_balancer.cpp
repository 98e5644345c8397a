#include "driver/host/collectives/core_balancer.h"

#include <algorithm>

namespace npu::host {
namespace {

constexpr Clock::duration kShortestPause = std::chrono::microseconds(500);
constexpr Clock::duration kLongestPause = std::chrono::milliseconds(500);

}  // namespace

std::optional<int> choose_emptier_core(std::span<const int> core_of_each_rank, int own,
                                       const cpu_set_t& allowed) {
  if (CPU_COUNT(&allowed) >= std::ssize(core_of_each_rank)) return std::nullopt;
  std::optional<int> emptiest;
  auto fewest = std::ranges::count(core_of_each_rank, own) - 1;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &allowed)) continue;
    if (const auto ranks = std::ranges::count(core_of_each_rank, core); ranks < fewest) {
      emptiest = core;
      fewest = ranks;
    }
  }
  return emptiest;
}

bool CoreBalancer::take_turn(Deadline now) {
  Deadline turn = next_turn_.load(std::memory_order_relaxed);
  return now >= turn && next_turn_.compare_exchange_strong(turn, now + kShortestPause);
}

void CoreBalancer::balance(std::span<const int> core_of_each_rank, Deadline now) {
  cpu_set_t allowed, only;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  const auto core = choose_emptier_core(core_of_each_rank, sched_getcpu(), allowed);
  // If the kernel keeps undoing the moves, it knows of other work on that core.
  const Clock::duration pause = pause_.load(std::memory_order_relaxed);
  if (!core) return pause_.store(pause - pause / 8, std::memory_order_relaxed);
  pause_.store(std::clamp(2 * pause, kShortestPause, kLongestPause), std::memory_order_relaxed);
  next_turn_.store(now + pause_.load(std::memory_order_relaxed), std::memory_order_relaxed);
  CPU_ZERO(&only);
  CPU_SET(*core, &only);
  if (sched_setaffinity(0, sizeof(only), &only) == 0)
    sched_setaffinity(0, sizeof(allowed), &allowed);
}

}  // namespace npu::host
