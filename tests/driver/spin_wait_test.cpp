#include "driver/host/collectives/spin_wait.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <map>
#include <utility>

#include "check.h"
#include "driver/host/collectives/core_balancer.h"
#include "driver/host/runtime/machine.h"
#include "util/cgroup.h"

namespace npu::test {

TEST(ranks_are_counted_against_the_cores_that_any_of_them_may_use) {
  using enum host::WaitPolicy;
  const auto policy = host::choose_wait_policy;
  check(policy({"11", "11"}, INFINITY) == kSpin && policy({"11", "11", "01"}, INFINITY) == kYield);
  check(policy({"1", "01", "0001"}, INFINITY) == kSpin && policy({"001", "001"}, 8) == kYield);
  check(std::ranges::count(host::own_cores(), '1') == host::machine_properties(0).cube_cores);
}

TEST(ranks_that_could_use_up_their_quota_sleep_at_once) {
  using enum host::WaitPolicy;
  const auto policy = host::choose_wait_policy;
  check(policy({"1111", "1111"}, 4) == kSpin && policy({"1111", "1111"}, 2) == kSleep);
  check(policy({"11", "11", "11"}, 2) == kYield && policy({"111", "111", "111"}, 2) == kSleep);
}

TEST(the_quota_is_the_lowest_of_a_control_group_and_its_ancestors) {
  const auto quota_with = [](const std::map<std::string, std::string>& files) {
    char root[] = "/tmp/npu-test-XXXXXX";
    check(mkdtemp(root) != nullptr);
    for (const auto& [name, text] : files) {
      const auto path = std::filesystem::path(root) / name;
      std::filesystem::create_directories(path.parent_path());
      std::ofstream(path) << text << "\n";
    }
    const double quota = cpu_quota(root);
    std::filesystem::remove_all(root);
    return quota;
  };
  const std::string groups = "proc/self/cgroup", top = "sys/fs/cgroup/";
  check(quota_with({}) == INFINITY);
  check(quota_with({{groups, "0::/"}, {top + "cpu.max", "max 100000"}}) == INFINITY);
  check(quota_with({{groups, "0::/pod/job"},
                    {top + "pod/cpu.max", "150000 100000"},
                    {top + "pod/job/cpu.max", "400000 100000"}}) == 1.5);
  check(quota_with({{groups, "4:cpuset:/other\n3:cpu,cpuacct:/job"},
                    {top + "cpu/cpu.cfs_quota_us", "-1"},
                    {top + "cpu/cpu.cfs_period_us", "100000"},
                    {top + "cpu/other/cpu.cfs_quota_us", "1000"},
                    {top + "cpu/other/cpu.cfs_period_us", "100000"},
                    {top + "cpu/job/cpu.cfs_quota_us", "100000"},
                    {top + "cpu/job/cpu.cfs_period_us", "50000"}}) == 2);
}

TEST(yields_stop_for_a_while_only_when_many_of_them_come_back_late) {
  using namespace std::chrono_literals;
  host::YieldBackoff backoff;
  host::Deadline now(1h);
  const auto pause_after = [&](int prompt_waits) {
    while (prompt_waits-- > 0) backoff.note_prompt_wait();
    const host::Deadline begin = std::exchange(now, now + 3ms), end = now;
    for (int rank = 0; rank < 8; ++rank) backoff.note_late_yield(begin, end);
    while (!backoff.allows_yield(now)) now += 1ms;
    return now - end;
  };
  for (int turn = 0; turn < 10; ++turn) check(pause_after(20) == 0ms);
  check(pause_after(1) == 0ms && pause_after(1) == 0ms);
  for (const auto expected : {3ms, 12ms, 48ms, 128ms, 128ms}) check(pause_after(1) == expected);
  check(pause_after(20) == 0ms);
}

TEST(a_rank_moves_only_to_an_allowed_core_with_two_ranks_fewer) {
  const auto choice = [](std::vector<int> cores, int own, std::vector<int> allowed) {
    cpu_set_t set;
    CPU_ZERO(&set);
    for (const int core : allowed) CPU_SET(core, &set);
    return host::choose_emptier_core(cores, own, set).value_or(-1);
  };
  check(choice({0, 0, 0, 1}, 0, {0, 1}) == 1 && choice({0, 0, 0, 1}, 0, {0, 1, 5}) == 5);
  check(choice({0, 0, 0, 1}, 1, {0, 1}) == -1 && choice({0, 0, 1}, 0, {0, 1}) == -1);
  check(choice({0, 0, 0, 1}, 0, {0}) == -1);
  check(choice({0, 0}, 0, {0, 1}) == -1);  // With a core for each, the kernel knows better.
}

TEST(a_rank_that_moves_keeps_its_affinity_and_moves_come_ever_more_seldom) {
  using namespace std::chrono_literals;
  const std::string allowed = host::own_cores();
  if (std::ranges::count(allowed, '1') < 2) return;
  host::CoreBalancer balancer;
  int turns = 0, moves = 0;
  for (host::Deadline now(1h); now < host::Deadline(1h + 1s); now += 1ms) {
    if (!balancer.take_turn(now)) continue;
    check(!balancer.take_turn(now));
    const int core = sched_getcpu();
    balancer.balance(std::vector(CPU_SETSIZE + 1, core), now);
    moves += sched_getcpu() != core;
    ++turns;
  }
  check(turns > 5 && turns < 30 && moves > 0 && host::own_cores() == allowed);
}

}  // namespace npu::test
