#include <random>
#include <thread>

#include "check.h"
#include "job.h"

namespace npu::test {
namespace {

using driver::Kind;
using driver::Operation;
using driver::Reduction;
using driver::Stage;
using Values = std::vector<int32_t>;

// What `source` has for `destination`, and the sum of that over all sources.
Values part(int source, int destination, size_t count) {
  Values values(count);
  for (size_t i = 0; i < count; ++i)
    values[i] = (source + 1) * static_cast<int>(i % 1009 + 7 * destination + 1);
  return values;
}

Values sum_of_parts(int size, int destination, size_t count) {
  return part(size * (size + 1) / 2 - 1, destination, count);
}

Values joined(int size, const std::function<Values(int)>& each) {
  Values all;
  for (int rank = 0; rank < size; ++rank) {
    const Values next = each(rank);
    all.insert(all.end(), next.begin(), next.end());
  }
  return all;
}

void check_collective(Rank& me, Kind kind, size_t count, int root, bool here,
                      bool is_declared_even = false) {
  const bool reduces =
      kind == Kind::kAllReduce || kind == Kind::kReduce || kind == Kind::kReduceScatter;
  const bool splits =
      kind == Kind::kReduceScatter || kind == Kind::kScatter || kind == Kind::kAllToAll;
  const bool joins = kind == Kind::kAllGather || kind == Kind::kGather || kind == Kind::kAllToAll;
  const bool from_root = kind == Kind::kBroadcast || kind == Kind::kScatter;
  const bool to_root = kind == Kind::kReduce || kind == Kind::kGather;
  const int mine = splits ? me.rank : 0;
  const Values expected = reduces ? sum_of_parts(me.size, mine, count)
                          : joins
                              ? joined(me.size, [&](int from) { return part(from, mine, count); })
                              : part(root, mine, count);
  const Buffer input(
      me.device, joined(splits ? me.size : 1, [&](int to) { return part(me.rank, to, count); }));
  const Buffer output(me.device, Values(expected.size()));

  Operation operation{.kind = kind,
                      .dtype = kInt32,
                      .reduction = reduces ? Reduction::kSum : Reduction::kNone,
                      .peer = from_root || to_root ? root : -1,
                      .is_declared_even = is_declared_even};
  if (!from_root || me.rank == root) operation.inputs = input.split(splits ? me.size : 1);
  if (!to_root || me.rank == root) operation.outputs = output.split(joins ? me.size : 1);
  check(me.run(operation, here) == Stage::kDone);
  check(operation.outputs.empty() || output.read() == expected);
}

Operation transfer(Kind kind, const Buffer& buffer, int peer) {
  Operation operation{.kind = kind, .dtype = kInt32, .peer = peer};
  (kind == Kind::kSend ? operation.inputs : operation.outputs) = {buffer.span()};
  return operation;
}

void await(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace

TEST(every_collective_on_every_layout) {
  for (const char* nodes : {"a", "aaa", "aabb", "abacb"}) {
    run_job(nodes, [](Rank& me) {
      std::mt19937 own(me.rank);
      int turn = 0;
      for (size_t count : {0, 1, 100, 4097, 140'001}) {
        for (Kind kind : {Kind::kAllReduce, Kind::kReduce, Kind::kReduceScatter, Kind::kBroadcast,
                          Kind::kAllGather, Kind::kGather, Kind::kScatter, Kind::kAllToAll}) {
          check_collective(me, kind, count, ++turn % me.size, own() % 2);
        }
      }
    });
  }
}

TEST(an_all_to_all_may_be_declared_even_on_any_of_the_ranks) {
  run_job("aaa", [](Rank& me) {
    // A bit for each rank.
    for (int declaring : {7, 7, 1, 6, 7, 0, 7, 2}) {
      for (size_t count : {3, 0, 20'000})
        check_collective(me, Kind::kAllToAll, count, 0, false, declaring >> me.rank & 1);
    }
  });
}

TEST(all_ranks_start_transfers_with_all_others_at_once) {
  run_job("aaaaa", [](Rank& me) {
    std::mt19937 own(me.rank);
    const Buffer out(me.device, Values(me.size, me.rank)), in(me.device, Values(me.size, me.rank));
    std::vector<std::unique_ptr<driver::Stream>> streams;
    std::vector<driver::Launch> unit;
    for (int peer = 0; peer < me.size; ++peer) {
      if (peer == me.rank) continue;
      for (Kind kind : {Kind::kSend, Kind::kRecv}) {
        Operation operation{.kind = kind, .dtype = kInt32, .peer = peer};
        if (kind == Kind::kSend) operation.inputs = {out.split(me.size)[peer]};
        if (kind == Kind::kRecv) operation.outputs = {in.split(me.size)[peer]};
        unit.push_back({operation, streams.emplace_back(me.device.create_stream()).get()});
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(own() % 20));
    me.communicator.launch(unit);
    check(me.communicator.finish_launch(kLong));
    for (const auto& stream : streams) check(stream->synchronize(kLong));
    check(in.read() == Values{0, 1, 2, 3, 4});
    me.barrier();
    me.communicator.close();  // Before its streams go.
  });
}

TEST(a_fast_rank_does_not_overrun_a_slow_one) {
  run_job("aaaa", [](Rank& me) {
    std::mt19937 own(me.rank);
    for (int round = 0; round < 500; ++round) {
      // Long enough for a peer to hand its collective from the caller's thread to the stream's.
      if (own() % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(30));
      check_collective(me, round % 3 ? Kind::kAllReduce : Kind::kBroadcast, 1 + round % 5,
                       round % 4, true);
    }
  });
}

TEST(transfers_run_beside_each_other_and_collectives) {
  for (const char* nodes : {"a", "aaa", "aab"}) {
    run_job(nodes, [](Rank& me) {
      const int next = (me.rank + 1) % me.size, previous = (me.rank + me.size - 1) % me.size;
      for (size_t count : {0, 1, 50'000, 2, 3}) {
        const Buffer out(me.device, part(me.rank, next, count)), in(me.device, Values(count));
        const driver::Launch unit[] = {{transfer(Kind::kSend, out, next), &me.sending},
                                       {transfer(Kind::kRecv, in, previous), &me.receiving}};
        // A driver may need both to connect, or to send to the rank itself.
        const bool together = count == 1 || (!is_host() && (count == 0 || me.size == 1));
        me.communicator.launch(std::span(unit).first(together ? 2 : 1));
        check(me.communicator.finish_launch(kLong));
        check_collective(me, Kind::kAllGather, 5, 0, true);
        if (!together) me.launch(unit[1].operation, me.receiving);
        check(me.sending.synchronize(kLong) && me.receiving.synchronize(kLong));
        check(in.read() == part(previous, me.rank, count));
      }
    });
  }
}

TEST(ranks_that_disagree_move_no_data) {
  for (const char* nodes : {"aaa", "aab", "abb"}) {
    run_job(nodes, [](Rank& me) {
      const Values before(me.rank == 2 ? 9000 : 4, 1);
      const Buffer data(me.device, before);
      const auto status = me.launch({.kind = Kind::kAllReduce,
                                     .dtype = kInt32,
                                     .reduction = Reduction::kSum,
                                     .inputs = {data.span()},
                                     .outputs = {data.span()}},
                                    me.stream);
      await([&] { return status->stage() == Stage::kFailed; });
      check(me.communicator.failure().has_value() && data.read() == before);
      check(!error_of([&] { me.device.fault().check(); }).empty());
      me.barrier();
    });
  }
}

TEST(pending_peers_names_the_missing_and_fail_ends_the_wait) {
  run_job("aaa", [](Rank& me) {
    check(me.run({.kind = Kind::kBarrier}) == Stage::kDone);
    if (me.rank == 2) {
      me.barrier();
      me.communicator.close();
      return;
    }
    const auto status = me.launch({.kind = Kind::kBarrier}, me.stream);
    // Only the host driver can tell, and only it fails the peers too.
    const auto pending_peers = [&] { return me.communicator.pending_peers(Kind::kBarrier, -1); };
    await([&] {
      return status->stage() == Stage::kRunning &&
             (!is_host() || pending_peers().awaited == std::vector{2});
    });
    check(pending_peers().gone.empty());
    me.barrier();
    await([&] { return !is_host() || pending_peers().gone == std::vector{2}; });
    if (me.rank == 0 || !is_host()) me.communicator.fail(dist_error(Code::kTimeout, "given up"));
    check(me.stream.synchronize(kLong) && status->stage() == Stage::kFailed);
    check(me.communicator.failure()->message() == "given up");
  });
}

TEST(closing_withdraws_a_receive_without_a_fault) {
  for (const char* nodes : {"aa", "ab"}) {
    run_job(nodes, [](Rank& me) {
      const Buffer in(me.device, {0});
      check(me.run(transfer(me.rank ? Kind::kSend : Kind::kRecv, in, 1 - me.rank)) == Stage::kDone);
      if (me.rank == 0) {
        const auto status = me.launch(transfer(Kind::kRecv, in, 1), me.stream);
        await([&] { return status->stage() == Stage::kRunning; });
        me.communicator.close();
        check(me.stream.synchronize(kLong) && status->stage() == Stage::kFailed);
      }
      me.barrier();
      check(!me.device.fault().peek() && !me.communicator.failure());
    });
  }
}

}  // namespace npu::test
