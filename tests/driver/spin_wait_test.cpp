#include "driver/host/collectives/spin_wait.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "check.h"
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

TEST(yields_stop_for_a_while_only_when_they_keep_coming_back_late) {
  using namespace std::chrono_literals;
  host::YieldBackoff backoff;
  host::Deadline now(1h);
  const auto yield_for = [&](auto time) {
    const host::Deadline begin = std::exchange(now, now + time);
    backoff.note_yield(begin, now);
    const host::Deadline end = now;
    while (!backoff.allows_yield(now)) now += 1ms;
    return now - end;
  };
  check(yield_for(5us) == 0ms && yield_for(3ms) == 0ms);
  check(yield_for(3ms) == 3ms && yield_for(3ms) == 12ms && yield_for(3ms) == 48ms);
  check(yield_for(3ms) == 128ms && yield_for(3ms) == 128ms);
  now += 10ms;
  check(yield_for(3ms) == 0ms);
}

}  // namespace npu::test
