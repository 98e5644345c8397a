#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

#include "checks/check.h"

using Floats = std::vector<float>;
constexpr int kFloat = 4, kSum = 0;

struct Config {
  size_t size = sizeof(Config);
  uint32_t magic = 0xf0f0f0f0, version = 2;
  uint64_t reserved = 0;
  uint32_t buffer = 200, deterministic = 0;
  char name[128] = "";
};

struct Rank {
  int all_reduce(size_t count = 1, int type = kFloat, int op = kSum) const {
    return call("HcclAllReduce", data, data, count, type, op, group, stream);
  }
  int synchronize() const { return call("aclrtSynchronizeStream", stream); }
  bool gave(int status, const Floats& values) const {
    return status == 0 && synchronize() == 0 && download(result, values.size()) == values;
  }

  int rank;
  Handle stream = start(rank);
  Handle group = nullptr;
  char* data = upload({1.f + rank, 10.f + rank, 20.f + rank});
  char* result = allocate(64);
};

void as_ranks(int size, const std::function<void(Rank&)>& body) {
  char root[4108];
  start();
  OK("HcclGetRootInfo", root);
  in_threads(size, [&](int rank) {
    Rank me{rank};
    OK("HcclCommInitRootInfo", size, root, rank, &me.group);
    body(me);
  });
}

TEST(collectives_compute) {
  as_ranks(3, [](Rank& me) {
    auto [rank, stream, group, data, result] = me;
    float r = rank;
    size_t ones[] = {1, 1, 1, 1, 1, 1, 1, 1, 1}, forwards[] = {0, 1, 2}, backwards[] = {2, 1, 0};
    float first = download(data, 3)[rank] - r;
    check(me.gave(call("HcclAllReduce", data, result, 2, kFloat, 1, group, stream), {6, 1320}));
    check(me.gave(call("HcclAllGather", data, result, 1, kFloat, group, stream), {1, 2, 3}));
    check(me.gave(call("HcclReduce", data, result, 1, kFloat, 2, 1, group, stream),
                  {rank == 1 ? 3.f : 1.f}));
    check(me.gave(call("HcclAllGatherV", data, 1, result, ones, backwards, kFloat, group, stream),
                  {3, 2, 1}));
    check(me.gave(call("HcclBroadcast", rank == 2 ? data : result, 1, kFloat, 2, group, stream),
                  {3}));
    check(me.gave(call("HcclReduceScatter", data, result, 1, kFloat, kSum, group, stream),
                  {3 * first + 3}));
    check(me.gave(
        call("HcclReduceScatterV", data, ones, forwards, result, 1, kFloat, 3, group, stream),
        {first}));
    check(me.gave(
        call("HcclScatter", rank == 1 ? data : nullptr, result, 1, kFloat, 1, group, stream),
        {first + 1}));
    Floats column{first, first + 1, first + 2};
    check(me.gave(call("HcclAlltoAll", data, 1, kFloat, result, 1, kFloat, group, stream), column));
    check(me.gave(call("HcclAlltoAllV", data, ones, forwards, kFloat, result, ones, backwards,
                       kFloat, group, stream),
                  {first + 2, first + 1, first}));
    check(
        me.gave(call("HcclAlltoAllVC", data, ones, kFloat, result, kFloat, group, stream), column));
    size_t next = (rank + 1) % 3, previous = (rank + 2) % 3;
    size_t ring[] = {0, size_t(data),   1, kFloat | next << 32,
                     1, size_t(result), 1, kFloat | previous << 32};
    check(me.gave(call("HcclBatchSendRecv", ring, 2, group, stream), {1.f + previous}));
    OK("HcclBarrier", group, stream);
    check(me.synchronize() == 0);
    OK("HcclCommDestroy", group);
    refused(me.all_reduce(), 1, "not a live communicator");
  });
}

TEST(processes_meet_by_rank_table_and_a_dead_one_goes_unnoticed) {
  auto table = R"({"job": )" + std::to_string(getpid()) +
               R"(, "device": [{"rank_id": "0"}, {"rank_id": "1"}]})";
  int file = memfd_create("table", 0);
  check(write(file, table.data(), table.size()) > 0);
  setenv("HCCL_EXEC_TIMEOUT", "0", 1);
  pid_t child = fork();
  alarm(60);
  Rank me{child == 0};
  auto path = "/proc/self/fd/" + std::to_string(file);
  for (int twice = 0; twice < 2; ++twice)
    OK("HcclCommInitClusterInfo", path.c_str(), me.rank, &me.group);
  constexpr size_t kCount = 1 << 20;
  me.result = me.data = upload(Floats(kCount, 1 + me.rank));
  check(me.gave(me.all_reduce(kCount), Floats(kCount, 3)));
  check(me.all_reduce() == 0);  // A small one takes another algorithm, which connects too.
  OK("aclrtSynchronizeStream", me.stream);
  if (child == 0) raise(SIGKILL);
  check(waitpid(child, nullptr, 0) == child && me.all_reduce() == 0);
  check(call("aclrtSynchronizeStreamWithTimeout", me.stream, 50) == 507046);
  check(call("HcclCommDestroy", me.group) == 20);
  OK("aclrtDeviceTaskAbort", 0, 0);
  OK("HcclCommDestroy", me.group);
}

TEST(configs_and_splits) {
  as_ranks(3, [](Rank& me) {
    uint32_t ranks[] = {2, 0};
    if (me.rank == 1) return;
    Handle part, parent = me.group;
    auto split = [&](Config config) {
      return call("HcclCreateSubCommConfig", &parent, 2, ranks, 1, me.rank == 0, &config, &part);
    };
    refused(split({.magic = 1}), 1, "magic");
    refused(split({.version = 10}), 1, "too few");
    refused(split({.buffer = 0}), 1, "buffer size");
    Config named;
    strcpy(named.name, "pair");
    check(split(named) == 0);
    refused(split(named), 1, "named 'pair' already");
    check(me.gave(call("HcclAllGather", me.data, me.result, 1, kFloat, part, me.stream), {3, 1}));
    parent = part;
    refused(split({}), 1, "cannot be split");
  });
}

TEST(bad_arguments_to_collectives) {
  as_ranks(1, [](Rank& me) {
    auto [rank, stream, group, data, result] = me;
    size_t one = 1, zero = 0;
    float host;
    refused(me.all_reduce(1, 7), 5, "uint8 cannot be reduced");
    refused(me.all_reduce(1, 10), 5, "fp64 cannot be reduced");
    refused(me.all_reduce(1, 11, 1), 5, "no product of bf16");
    refused(me.all_reduce(1, kFloat, 4), 1, "no reduction 4");
    refused(call("HcclBroadcast", data, 1, 14, 0, group, stream), 5, "data type 14");
    refused(call("HcclBroadcast", &host, 1, kFloat, 0, group, stream), 1, "not device memory");
    refused(call("HcclAlltoAll", data, 1, kFloat, data, 1, kFloat, group, stream), 1, "overlap");
    refused(call("HcclAllGatherV", data, 1, data, &one, &zero, kFloat, group, stream), 1,
            "overlap");
    refused(call("HcclSend", data, 1, kFloat, 0, group, stream), 1, "cannot have the peer 0");
  });
}

TEST(ranks_that_disagree) {
  as_ranks(2, [](Rank& me) {
    auto broadcast = [&](int root) {
      return call("HcclBroadcast", me.data, 1, kFloat, root, me.group, me.stream);
    };
    refused(me.all_reduce(1 + me.rank), 1, "count=2");
    refused(me.all_reduce(1, me.rank ? 2 : kFloat), 1, "dtype=2");
    refused(me.all_reduce(1, kFloat, me.rank), 1, "op=1");
    refused(broadcast(me.rank), 1, "root=1");
    refused(me.rank ? broadcast(0) : me.all_reduce(), 1, "HcclBroadcast");
    check(me.all_reduce() == 0 && me.all_reduce(1 + me.rank) == 0);
    refused(me.synchronize(), 507018, "count=2");
    int error;
    OK("HcclGetCommAsyncError", me.group, &error);
    check(error == 21);
  });
}

TEST(a_send_waits_for_its_receive) {
  std::atomic<bool> seen_pending = false;
  as_ranks(2, [&](Rank& me) {
    auto transfer = [&] {
      return call(me.rank ? "HcclRecv" : "HcclSend", me.rank ? me.result : me.data, 1, kFloat,
                  1 - me.rank, me.group, me.stream);
    };
    check(transfer() == 0 && me.synchronize() == 0);
    if (me.rank) seen_pending.wait(false);
    check(transfer() == 0);
    if (me.rank) return check(me.gave(0, {1}));
    check(call("aclrtSynchronizeStreamWithTimeout", me.stream, 20) == 507046);
    seen_pending = true;
    seen_pending.notify_one();
    check(me.synchronize() == 0);
  });
}

TEST(calls_on_one_device_are_serial_and_destroy_frees_a_stuck_one) {
  as_ranks(2, [](Rank& me) {
    if (me.rank) return;
    in_threads(2, [&](int) {
      OK("aclrtSetDevice", 0);
      // Whichever comes second is refused, and frees the first.
      check(me.all_reduce() == 7);
      if (!strstr(call<const char*>("aclGetRecentErrMsg"), "another thread")) return;
      expect_refusals(1);
      char root[4108];
      Handle group;
      OK("HcclGetRootInfo", root);
      refused(call("HcclCommInitRootInfo", 1, root, 0, &group), 7, "another thread");
      OK("HcclCommDestroy", me.group);
    });
  });
}

TEST(one_communicator_on_two_streams) {
  as_ranks(2, [](Rank& me) {
    check(me.all_reduce() == 0 && me.synchronize() == 0);
    if (me.rank) return;
    OK("aclrtSetStreamFailureMode", me.stream, 1);
    Gate first(me.stream);
    check(me.all_reduce() == 0);
    me.stream = new_stream();
    check(me.all_reduce() == 0);
    first.open();
    refused(me.synchronize(), 507018, "at once");
  });
}

TEST(timeouts) {
  setenv("HCCL_EXEC_TIMEOUT", "0.02", 1);
  char root[4108];
  Rank alone{0};
  setenv("CANN_DOUBLE_CONNECT_TIMEOUT", "0.02", 1);
  OK("HcclGetRootInfo", root);
  check(call("HcclCommInitRootInfo", 2, root, 0, &alone.group) == 9);
  unsetenv("CANN_DOUBLE_CONNECT_TIMEOUT");
  setenv("CANN_DOUBLE_INJECT", "hang:aclrtMemsetAsync", 1);
  as_ranks(2, [](Rank& me) {
    if (me.rank) OK("aclrtMemsetAsync", me.data, 4, 0, 4, me.stream);
    check(me.all_reduce() == 0);
    if (!me.rank) check(me.synchronize() == 507048);
  });
}

TEST(a_stream_waits_for_a_value) {
  Rank me{0};
  refused(call("aclrtValueWrite", me.result + 4, 7, 0, me.stream), 107008, "8-aligned");
  OK("aclrtValueWait", me.result, 7, /*equal*/ 1, me.stream);
  Handle writer = new_stream();
  OK("aclrtValueWrite", me.result, 8, 0, writer);
  check(call("aclrtSynchronizeStreamWithTimeout", me.stream, 20) == 507046);
  OK("aclrtValueWrite", me.result, 7, 0, writer);
  check(me.synchronize() == 0);
}

TEST(resume_follows_abort) {
  as_ranks(2, [](Rank& me) {
    me.result = me.data;
    check(me.gave(me.all_reduce(), {3}));
    if (me.rank) check(me.all_reduce(2) == 0);
    refused(call("HcclCommResume", me.group), 1, "after aclrtDeviceTaskAbort");
    OK("aclrtDeviceTaskAbort", me.rank, 0);
    refused(me.all_reduce(), 22, "suspended");
    OK("HcclCommResume", me.group);
    check(me.gave(me.all_reduce(), {6}));
  });
}
