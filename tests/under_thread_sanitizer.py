"""Runs tests on the libtorch_npu.so in a folder, which was built with ThreadSanitizer.

It fails if a test does, or if the sanitizer finds a fault of ours in any process.
"""

import re
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent
LIBRARY = "libtorch_npu.so"
FILES = (
    "multiproc/hccl/test_failures.py",
    "multiproc/hccl/test_streams.py",
    "multiproc/hccl/test_threads.py",
    "multiproc/npu/test_recovery.py",
    "npu/graphs/test_graphs.py",
    "npu/memory/test_memory_pools.py",
    "npu/memory/test_pinned_memory.py",
    "npu/test_device.py",
    "npu/test_streams.py",
    "profiler/test_profiler.py",
)
CHOSEN = "thread or abort or test_recovery or test_streams"
IS_LOADED = "import sys, torch; assert sys.argv[1] in open('/proc/self/maps').read()"


def is_ours(report):
    """Whether a report is anything but a race with code that the sanitizer cannot follow.

    PyTorch, Python and libstdc++ are not instrumented, so it misses their reference counts.
    """
    if "ThreadSanitizer: data race" not in report:
        return True
    for access in report.split("\n\n")[:2]:
        frames = [each for each in re.findall(r"#\d+ .*", access) if "(libtsan" not in each]
        if frames and (LIBRARY not in frames[0] or "exception_ptr::_M_release" in access):
            return False
    return True


def main(folder):
    runtime = subprocess.check_output(["c++", "-print-file-name=libtsan.so"], text=True).strip()
    options = f"log_path={folder}/report suppressions={TESTS}/thread_sanitizer.supp exitcode=0"
    options += " die_after_fork=0 report_thread_leaks=0 report_signal_unsafe=0"
    settings = [f"LD_PRELOAD={runtime}", f"LD_LIBRARY_PATH={folder}", f"TSAN_OPTIONS={options}"]
    # Without address randomisation, which older sanitizers cannot cope with on newer kernels.
    python = ["setarch", "-R", "env", *settings, sys.executable]
    for log in folder.glob("report.*"):
        log.unlink()

    # Or the ordinary library would pass for it.
    subprocess.run([*python, "-c", IS_LOADED, folder / LIBRARY], cwd=TESTS, check=True)
    pytest = ["-m", "pytest", "--numprocesses=2", "--dist=loadfile", "-k", CHOSEN, *FILES]
    status = subprocess.run([*python, *pytest], cwd=TESTS, check=False).returncode

    logs = "".join(log.read_text(errors="replace") for log in folder.glob("report.*"))
    reports = re.findall(r"WARNING: ThreadSanitizer.*?SUMMARY[^\n]*", logs, re.DOTALL)
    return "\n\n".join(filter(is_ours, reports)) or status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
