#include <dirent.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>

#include "checks/check.h"

using Floats = std::vector<float>;
constexpr size_t kHuge = 2 << 20;

TEST(counting_needs_no_init_and_starts_no_thread) {
  auto threads = [] {
    int entries = 0;
    DIR* folder = opendir("/proc/self/task");
    while (readdir(folder)) ++entries;
    closedir(folder);
    return entries;
  };
  int before = threads(), count;
  OK("aclrtGetDeviceCount", &count);
  check(count == 8);
  setenv("ASCEND_RT_VISIBLE_DEVICES", "1,3,8", 1);
  OK("aclrtGetDeviceCount", &count);
  char version[128];
  OK("aclsysGetVersionStr", "runtime", version);
  check(count == 2 && version == std::string("9.1.0") && threads() == before);
}

TEST(work_needs_init_and_its_own_context) {
  char* data;
  refused(call("aclrtSetDevice", 0), 100001, "aclInit");
  Handle stream = start(), event = new_event();
  in_threads(1, [&](int) { refused(call("aclrtMalloc", &data, 4, 0), 107002, "no device"); });
  refused(call("aclrtSetDevice", 8), 107001, "no device 8");
  Handle other = start(1);
  refused(call("aclrtMemsetAsync", allocate(4), 4, 0, 4, stream), 107003, "another context");
  refused(call("aclrtRecordEvent", event, other), 107003, "the event is of device 0");
  OK("aclrtStreamWaitEvent", other, event);
  OK("aclFinalize");
  refused(call("aclFinalize"), 100037, "already");
}

TEST(device_memory_faults_on_the_host) {
  int status = in_child([] {
    start();
    signal(SIGSEGV, SIG_DFL);
    *static_cast<volatile char*>(upload({1})) = 0;
  });
  check(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

TEST(allocation_and_free) {
  Handle stream = start();
  char* data;
  refused(call("aclrtMalloc", &data, 0, 0), 107000, "zero bytes");
  data = allocate(60ul << 30);
  check(std::isnan(download(data + (50ul << 30), 1)[0]));
  char* more;
  check(call("aclrtMalloc", &more, 5ul << 30, 0) == 207001);
  refused(call("aclrtFree", nullptr), 107000, "not the start");
  refused(call("aclrtFree", data + 64), 107000, "not the start");
  Gate gate(stream);
  OK("aclrtMemsetAsync", data, 4, 0, 4, stream);
  refused(call("aclrtFree", data), 107000, "queued work");
  check(is_pending(stream) && std::isnan(download(data, 1)[0]));
  gate.open();
  OK("aclrtSynchronizeStream", stream);
  check(download(data, 1) == Floats{0});
  OK("aclrtFree", data);
  allocate(5ul << 30);
}

TEST(copies) {
  start(1);
  char* far = upload({7});
  Handle stream = start(0);
  char *near = allocate(4), host[256];
  refused(call("aclrtMemcpy", near, 4, host, 8, 1), 107000, "do not fit");
  refused(call("aclrtMemcpy", near, 256, host, 256, 1), 107000, "past the end");
  refused(call("aclrtMemcpyAsync", host, 4, host + 4, 4, 0, stream), 207000, "host to host");
  refused(call("aclrtMemcpyAsync", near, 4, host, 4, 2, stream), 107000, "the kind is 2");
  refused(call("aclrtMemcpyAsync", near, 4, far, 4, 3, stream), 107000, "peer access");
  refused(call("aclrtMemcpy", near, 4, far, 4, 3), 107000, "peer access");
  refused(call("aclrtDeviceEnablePeerAccess", 1, 1), 107000, "reserved");
  OK("aclrtDeviceEnablePeerAccess", 1, 0);
  OK("aclrtMemcpyAsync", near, 4, far, 4, 3, stream);
  float pageable = 0;
  OK("aclrtMemcpyAsync", &pageable, 4, near, 4, 2, stream);
  check(pageable == 7);
}

TEST(virtual_memory) {
  start();
  int properties[8] = {0, 0, 4, 0, 1};
  char* range;
  Handle a, b;
  refused(call("aclrtReserveMemAddress", &range, 4 * kHuge, 64, nullptr, 0), 107000, "reserved");
  OK("aclrtReserveMemAddress", &range, 4 * kHuge, 0, nullptr, 1);
  refused(call("aclrtMallocPhysical", &a, kHuge, properties, 1), 107000, "reserved");
  OK("aclrtMallocPhysical", &a, 2 * kHuge, properties, 0);
  OK("aclrtMallocPhysical", &b, kHuge, properties, 0);
  refused(call("aclrtMapMem", range, kHuge, 0, a, 0), 107000, "covers");
  refused(call("aclrtMapMem", range + 4096, kHuge, 0, b, 0), 107008, "boundary");
  refused(call("aclrtMapMem", range, kHuge, 1, b, 0), 107000, "reserved");
  OK("aclrtMapMem", range, 2 * kHuge, 0, a, 0);
  OK("aclrtMapMem", range + 2 * kHuge, kHuge, 0, b, 0);
  float across[] = {1, 2};
  OK("aclrtMemcpy", range + 2 * kHuge - 4, 8, across, 8, 1);
  refused(call("aclrtReleaseMemAddress", range), 107000, "still mapped");
  OK("aclrtUnmapMem", range);
  OK("aclrtUnmapMem", range + 2 * kHuge);
  refused(call("aclrtMemcpy", range, 8, across, 8, 1), 107000, "not mapped");
  OK("aclrtMapMem", range, kHuge, 0, b, 0);
  OK("aclrtFreePhysical", b);
  check(download(range, 1) == Floats{2});
  OK("aclrtUnmapMem", range);
  OK("aclrtReleaseMemAddress", range);
}

TEST(exported_memory) {
  start();
  char key[65], *imported;
  int pid = getpid();
  OK("aclrtIpcMemGetExportKey", upload({5}), 4, key, 65, 0);
  refused(call("aclrtIpcMemImportByKey", &imported, key, 0), 107000, "list");
  OK("aclrtIpcMemSetImportPid", key, &pid, 1);
  OK("aclrtIpcMemImportByKey", &imported, key, 0);
  check(download(imported, 1) == Floats{5});
  OK("aclrtIpcMemClose", key);
  OK("aclrtIpcMemClose", key);
}

TEST(streams_and_events) {
  Handle stream = start(), other = new_stream(), event = new_event(), silent = new_event(2);
  refused(call("aclrtSynchronizeStreamWithTimeout", stream, 0), 107000, "timeout");
  refused(call("aclrtSynchronizeEventWithTimeout", event, -2), 107000, "timeout");
  refused(call("aclrtSynchronizeDeviceWithTimeout", 0), 107000, "timeout");
  OK("aclrtSetStreamFailureMode", stream, 0);
  refused(call("aclrtSetStreamFailureMode", stream, 1), 107000, "already");
  refused(call("aclrtStreamWaitEvent", stream, silent), 107000, "sync flag");
  refused(call("aclrtResetEvent", event, stream), 107000, "Ex event");
  Gate gate(stream);
  OK("aclrtRecordEvent", event, stream);
  OK("aclrtStreamWaitEvent", other, event);
  check(call("aclrtSynchronizeStreamWithTimeout", other, 5) == 507046);
  check(call("aclrtSynchronizeEventWithTimeout", event, 5) == 507047);
  gate.open();
  OK("aclrtSynchronizeStream", other);
  float milliseconds;
  refused(call("aclrtEventElapsedTime", &milliseconds, event, event), 107000, "timing flag");
  for (int count = 3; count < 1984; ++count) new_stream();
  refused(call("aclrtCreateStream", &other), 207008, "1984");
}

TEST(a_callback_may_not_call_the_runtime) {
  Handle stream = start();
  auto callback = +[](void*) { refused(call("aclrtSynchronizeDevice"), 107000, "callback"); };
  OK("aclrtLaunchHostFunc", stream, callback, nullptr);
  OK("aclrtSynchronizeStream", stream);
}

TEST(capture) {
  Handle stream = start(), event = new_event(), model;
  char* data = upload({1});
  int status;
  for (int misuse = 0; misuse < 4; ++misuse) {
    OK("aclmdlRICaptureBegin", stream, 0);
    OK("aclrtRecordEvent", event, stream);
    refused(misuse == 0   ? call("aclrtSynchronizeStream", stream)
            : misuse == 1 ? call("aclrtStreamQuery", stream, &status)
            : misuse == 2 ? call("aclrtQueryEventStatus", event, &status)
                          : call("aclrtMemcpy", &status, 4, data, 4, 2),
            107041, "being captured");
    check(call("aclmdlRICaptureEnd", stream, &model) == 107041);
  }
  OK("aclmdlRICaptureBegin", stream, 0);
  OK("aclrtMemsetAsync", data, 4, 0, 4, stream);
  OK("aclmdlRICaptureEnd", stream, &model);
  OK("aclrtSynchronizeStream", stream);
  check(download(data, 1) == Floats{1});
  OK("aclmdlRIExecuteAsync", model, stream);
  OK("aclrtSynchronizeStream", stream);
  check(download(data, 1) == Floats{0});
}

TEST(by_default_a_stream_runs_on_after_a_failure) {
  setenv("CANN_DOUBLE_INJECT", "task:aclrtMemsetAsync=507015@1; aclrtFree=507899", 1);
  Handle stream = start();
  char* data = upload({1, 2});
  OK("aclrtMemsetAsync", data, 4, 0, 4, stream);
  OK("aclrtMemsetAsync", data + 4, 4, 0, 4, stream);
  check(call("aclrtSynchronizeStream", stream) == 507015);
  OK("aclrtSynchronizeStream", stream);
  check(download(data, 2) == Floats{1, 0} && call("aclrtFree", data) == 507899);
}

TEST(a_memory_fault_stops_the_context_until_abort_and_repair) {
  setenv("CANN_DOUBLE_INJECT", "task:aclrtMemsetAsync=507053@1", 1);
  Handle stream = start(), other = new_stream(), event = new_event();
  OK("aclrtSetStreamFailureMode", stream, 1);
  char* data = allocate(4);
  Gate gate(stream);
  OK("aclrtMemsetAsync", data, 4, 0, 4, stream);
  OK("aclrtRecordEvent", event, stream);
  gate.open();
  check(call("aclrtSynchronizeEvent", event) == 507053);
  int done;
  OK("aclrtQueryEventStatus", event, &done);
  check(!done && is_pending(stream) && call("aclrtRecordEvent", event, other) == 507053);
  char *range[16], *verbose[322];
  size_t count;
  OK("aclrtGetErrorVerbose", 0, verbose);
  OK("aclrtGetMemUceInfo", 0, range, 1, &count);
  check(count == 1 && range[0] == data && verbose[2] == data);
  refused(call("aclrtMemUceRepair", 0, range, 1), 107000, "after aclrtDeviceTaskAbort");
  refused(call("aclrtRepairError", 0, verbose), 107000, "after aclrtDeviceTaskAbort");
  OK("aclrtDeviceTaskAbort", 0, 0);
  refused(call("aclrtGetErrorVerbose", 0, verbose), 107000, "before aclrtDeviceTaskAbort");
  check(call("aclrtSynchronizeDevice") == 507053);
  OK("aclrtMemUceRepair", 0, range, 1);
  OK("aclrtMemsetAsync", data, 4, 0, 4, stream);
  OK("aclrtSynchronizeDevice");
  check(download(data, 1) == Floats{0});
}

TEST(an_abort_frees_waiters) {
  setenv("CANN_DOUBLE_INJECT", "hang:aclrtMemcpyAsync", 1);
  Handle stream = start();
  char *data = allocate(4), pageable[4];
  for (int code : {107022, 107023}) {
    in_threads(2, [&](int thread) {
      OK("aclrtSetDevice", 0);
      // A pageable copy enqueues and waits in one call.
      if (thread) return check(call("aclrtMemcpyAsync", data, 4, pageable, 4, 1, stream) == code);
      while (!is_pending(stream)) usleep(1000);
      check((code == 107022 ? call("aclrtDeviceTaskAbort", 0, 0)
                            : call("aclrtStreamAbort", stream)) == 0);
    });
    check(!is_pending(stream));
  }
  OK("aclrtFree", data);
}

TEST(dump_and_stress_calls) {
  start();
  refused(call("aclmdlFinalizeDump"), 107000, "comes first");
  OK("aclmdlInitDump");
  refused(call("aclmdlSetDump", "/dev/null"), 100000, "JSON");
  OK("aclmdlFinalizeDump");
  size_t test[11] = {0, reinterpret_cast<size_t>(allocate(10ul << 30)), 10ul << 30};
  OK("AmlAicoreDetectOnline", 0, test);
  test[10] = 1;
  refused(call("AmlAicoreDetectOnline", 0, test), 107000, "reserved");
}
