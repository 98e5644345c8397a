#include <cstring>
#include <thread>

#include "check.h"
#include "job.h"

namespace npu::test {

TEST(memory_runs_out_and_comes_back) {
  const auto device = the_driver().open(0);
  const size_t total = device->memory_info().total;
  check(device->allocate(total + 1) == nullptr && device->allocate(SIZE_MAX) == nullptr);
  void* all = device->allocate(total);
  check(all != nullptr && device->memory_info().free == 0 && device->allocate(1) == nullptr);
  check(!error_of([&] { device->free(static_cast<char*>(all) + 64); }).empty());
  device->free(all);
  check(device->memory_info().free == total);
}

TEST(a_range_is_backed_piece_by_piece) {
  const auto device = the_driver().open(0);
  const size_t piece = device->memory_rules().granularity, total = device->memory_info().total;
  auto* range = static_cast<char*>(device->reserve(2 * total));
  check(range != nullptr && device->memory_info().free == total);
  check(device->map(range + piece, piece) && device->memory_info().free == total - piece);
  check(!device->map(range + 2 * piece, total));
  for (char* refused : {range + 1, range + piece, range + 2 * total}) {
    check(!error_of([&] { (void)device->map(refused, piece); }).empty());
  }
  check(contains(error_of([&] { device->release(range); }), "mapped"));
  device->unmap(range + piece);
  device->release(range);
  check(device->memory_info().free == total);
}

TEST(streams_and_events_order_pending_work) {
  run_job("aa", [](Rank& me) {
    const Buffer data(me.device, {me.rank + 1});
    const driver::Operation sum{.kind = driver::Kind::kAllReduce,
                                .dtype = kInt32,
                                .reduction = driver::Reduction::kSum,
                                .inputs = {data.span()},
                                .outputs = {data.span()}};
    check(me.run(sum) == driver::Stage::kDone);  // A driver may connect now.
    if (me.rank == 1) {
      me.barrier();
      check(me.run(sum) == driver::Stage::kDone);
      return;
    }
    const auto other = me.device.create_stream();
    const auto start = me.device.create_event(true), end = me.device.create_event(true);
    auto* pinned = static_cast<int32_t*>(the_driver().allocate_pinned(4));
    check(end->query());
    start->record(me.stream);
    check(start->synchronize(kLong));
    me.launch(sum, me.stream);
    end->record(me.stream);
    other->wait(*end);
    other->copy(pinned, data.span().data, 4, driver::CopyKind::kDeviceToHost);
    check(!end->query() && !other->query() && !other->synchronize(std::chrono::milliseconds(30)));
    check(!error_of([&] { start->milliseconds_until(*end); }).empty());
    me.barrier();
    check(other->synchronize(kLong) && end->query() && *pinned == 6);
    check(start->milliseconds_until(*end) >= 30);
    the_driver().free_pinned(pinned);
  });
}

TEST(many_threads_share_a_stream) {
  const auto device = the_driver().open(0);
  const auto stream = device->create_stream();
  std::vector<std::jthread> threads;
  for (int32_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      const Buffer cell(*device, {0});
      const auto event = device->create_event(thread % 2);
      auto* pinned = static_cast<int32_t*>(the_driver().allocate_pinned(8));
      for (int32_t round = 0; round < 2000; ++round) {
        pinned[0] = round;
        stream->copy(cell.span().data, pinned, 4, driver::CopyKind::kHostToDevice);
        stream->copy(pinned + 1, cell.span().data, 4, driver::CopyKind::kDeviceToHost);
        event->record(*stream);
        check(event->synchronize(kLong) && pinned[1] == round);
      }
      the_driver().free_pinned(pinned);
    });
  }
}

TEST(a_fault_stays_until_it_is_both_reported_and_retired) {
  driver::Fault fault;
  const auto reports = [&] { return contains(error_of([&] { fault.check(); }), "broken"); };
  const int owner = 0;
  fault.set(dist_error(Code::kHccl, "broken"), &owner);
  check(reports() && reports());
  fault.retire(&owner);
  check(!reports());
  fault.set(dist_error(Code::kHccl, "broken"), &owner);
  fault.retire(&owner);
  check(reports() && !reports());
}

}  // namespace npu::test
