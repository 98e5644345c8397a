"""The checks of includes and of threads can fail."""

import sys

import pytest
from programs import CHECKOUT, run
from under_thread_sanitizer import is_ours


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        ({"util/a.h": '"core/runtime/b.h"'}, "core/runtime is not below util"),
        ({"ops/host/a.h": '"ops/cann/b.h"'}, "ops/cann is not below ops/host"),
        ({"core/a.h": '"driver/host/driver.h"'}, "only through driver/api"),
        ({"driver/api/a.h": "<c10/core/Stream.h>"}, "nothing of torch"),
        ({"core/a.h": "<pybind11/stl.h>"}, "only the bindings"),
        ({"core/a.h": '"core/b.h"', "core/b.h": '"core/a.h"'}, "a circle"),
        ({"extra/a.h": "<map>"}, "add extra to LAYERS"),
    ],
)
def test_an_include_against_the_order_is_named(tmp_path, files, fault):
    for name, included in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#include {included}\n")
    outcome = run([sys.executable, CHECKOUT / "tools/check_includes.py", tmp_path], check=False)
    assert outcome.status == 1 and fault in outcome.stderr


@pytest.mark.parametrize(("other", "counts"), [("libtorch_npu", True), ("libtorch_cpu", False)])
def test_a_race_counts_if_both_accesses_are_ours(other, counts):
    report = f"""WARNING: ThreadSanitizer: data race (pid=1)
  Write of size 8 at 0x10 by thread T4:
    #0 operator delete(void*, unsigned long) tsan_new_delete.cpp:150 (libtsan.so+0x86c3d)
    #1 npu::watchdog::Watchdog::~Watchdog() watchdog.h:38 (libtorch_npu.so+0x260e30)

  Previous read of size 8 at 0x10 by main thread:
    #0 read() <null> ({other}.so+0x47fdc)
    #1 npu::wait_until() wait.cpp:32 (libtorch_npu.so+0x2e30)

SUMMARY: ThreadSanitizer: data race"""
    assert is_ours(report) == counts
    assert is_ours(report.replace("data race", "lock-order-inversion"))
