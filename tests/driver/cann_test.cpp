// What only the cann driver has. The rest of its tests need processes, and are in tests/ops/cann.
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "check.h"
#include "driver/cann/abi/acl.h"
#include "driver/cann/runtime/installation.h"
#include "driver/host/runtime/device.h"
#include "job.h"

namespace npu::test {

TEST(device_nodes_are_counted_and_only_those_that_are_needed_must_open) {
  char name[] = "/tmp/npu-test-XXXXXX";
  const std::filesystem::path folder = mkdtemp(name);
  for (const char* node : {"davinci0", "davinci5", "davinci_manager", "null"})
    std::ofstream(folder / node);
  check(cann::take_inventory(folder).count == (is_host() ? 0 : 2));
  const auto close = [&](const char* node) {
    std::filesystem::remove(folder / node);
    std::filesystem::create_symlink("gone", folder / node);  // Even root cannot open it.
  };
  const auto is_refused_for = [&](const char* phrase) {
    const driver::Inventory found = cann::take_inventory(folder);
    return found.count == 0 && contains(found.problem, phrase);
  };
  close("davinci10");
  if (!is_host()) {
    check(cann::take_inventory(folder).count == 8);  // The double's own count.
    setenv("ASCEND_RT_VISIBLE_DEVICES", "1", 1);
    const driver::Inventory share = cann::take_inventory(folder);
    unsetenv("ASCEND_RT_VISIBLE_DEVICES");
    check(share.count == 1 && share.problem.empty());
  }
  for (const char* node : {"davinci0", "davinci5"}) close(node);
  check(is_refused_for("davinci0 cannot be opened"));
  close("davinci_manager");
  check(is_refused_for("davinci_manager cannot be opened"));
  std::filesystem::remove_all(folder);
}

void check_memory_error(bool is_seen_before_the_abort) {
  const auto device = the_driver().open(0);
  const cann::Function<cann::Library::kRuntime, int(void*, size_t, int32_t, size_t, void*)> fill(
      "aclrtMemsetAsync");
  const auto stream = device->create_stream();
  const Buffer from(*device, {7}), to(*device, {0});
  const auto fault = [&] { return error_of([&] { device->fault().check(); }); };
  if (is_host()) {
    static_cast<host::Device&>(*device).lose_memory({to.span().data, 4});
  } else {
    fill(to.span().data, 4, 0, 4, stream->handle());
    // Past the driver, which so learns nothing.
    check(cann::aclrtSynchronizeStreamWithTimeout.unchecked(stream->handle(), -1) != 0);
  }
  if (is_seen_before_the_abort) {
    check(stream->synchronize(kLong) && contains(fault(), "UCE ERROR"));
    check(!device->bad_memory().empty());
    check(contains(error_of([&] { device->repair(); }), "must be aborted"));
  }
  device->abort(framework_error(Code::kAcl, "stopped"));
  check(contains(fault(), "UCE ERROR") && !device->bad_memory().empty());
  device->repair();
  stream->copy(to.span().data, from.span().data, 4, driver::CopyKind::kDeviceToDevice);
  check(stream->synchronize(kLong) && fault().empty() && to.read() == from.read());
}

TEST(a_memory_error_stops_the_device_until_it_is_aborted_and_repaired) {
  for (bool is_seen_before_the_abort : {true, false}) check_memory_error(is_seen_before_the_abort);
}

TEST(the_vendors_stress_tests_run_where_there_are_some) {
  run_job("aa", [](Rank& me) {
    const auto expected = is_host() ? driver::TestResult::kNotRun : driver::TestResult::kPassed;
    const driver::MemoryRange workspace{me.device.allocate(8 << 20), 8 << 20};
    check(me.run({.kind = driver::Kind::kBarrier}) == driver::Stage::kDone);
    check(me.device.test_cores(workspace) == expected &&
          me.communicator.test_links(workspace) == expected);
    me.device.free(workspace.data);
  });
}

}  // namespace npu::test
