"""How long `torch-npu preflight` takes on 8 host devices, beside `import torch`."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import time

PREFLIGHT = ["-m", "torch_npu.cli", "preflight", "--json"]
# The arguments of Python, the fault, and the exit status that is right.
CASES = {
    "import torch": (["-c", "import torch"], "", 0),
    "healthy": (PREFLIGHT, "", 0),
    "a slow device and a slow link": (
        PREFLIGHT,
        "slow_device:device=2,factor=5;slow_link:devices=4-5,factor=20",
        2,
    ),
}


def core_seconds() -> float:
    """The processor time of the children that have ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    """Print the time of each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    os.environ.update(TORCH_NPU_DRIVER="host", TORCH_NPU_HOST_DEVICES="8")
    os.environ["TORCH_NPU_NODE_ID"] = f"preflight-benchmark-{os.getpid()}"
    print("| Run | Median s | Longest s | Core seconds |\n|---|---|---|---|")
    for name, (arguments, fault, status) in CASES.items():
        os.environ["TORCH_NPU_FAULTS"] = fault
        times, before = [], core_seconds()
        for _ in range(repeats):
            start = time.monotonic()
            result = subprocess.run([sys.executable, *arguments], capture_output=True, timeout=600)
            times.append(time.monotonic() - start)
            if result.returncode != status:
                sys.exit(f"{name}: exit status {result.returncode}\n{result.stdout.decode()}")
        cores = (core_seconds() - before) / repeats
        print(f"| {name} | {statistics.median(times):.1f} | {max(times):.1f} | {cores:.1f} |")


if __name__ == "__main__":
    main()
