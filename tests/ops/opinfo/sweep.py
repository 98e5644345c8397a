"""Compares PyTorch's operator database on the device with the CPU, and prints the result as JSON.

    PYTHONPATH=tests python -m ops.opinfo.sweep SAMPLES DTYPE... [--only ENTRY...]

It uses the driver that the environment selects. An entry is native if no form of any of its samples
has failed or fallen back to the CPU, gradients included. The host driver has no fallback, unless
it is strict.

The work is done in other processes, since the database changes global state when it is imported,
and so that a crash, a hang or a failed device costs only one entry.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field

WORKER = [sys.executable, "-Wignore", "-Xfaulthandler", "-m", "ops.opinfo.worker"]
# On a worker's stderr, this comes before the name of each entry.
MARK = "\nOpInfo entry: "
# The name of what follows the last entry. The double refuses leaks there.
EXIT = "(exit)"
SECONDS_PER_ENTRY = 600
SECONDS_PER_WORKER = 7200


@dataclass
class Entry:
    is_supported: bool = True
    comparisons: dict[str, int] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)

    @property
    def is_clean(self):
        return self.is_supported and not self.failures and not self.fallbacks


def run_worker(worker, job):
    """The entries that it has come to, and whether they were the last."""
    ended = subprocess.run(
        worker, input=json.dumps(job), capture_output=True, text=True, timeout=SECONDS_PER_WORKER
    )
    lines = map(json.loads, ended.stdout.splitlines())
    entries = {name: Entry(**fields) for name, fields in lines}
    logs = dict(each.split("\n", 1) for each in ended.stderr.split(MARK)[1:])
    if not logs:
        raise RuntimeError(f"The worker did not start:\n{ended.stderr}")
    for name, log in logs.items():
        failures = entries.setdefault(name, Entry()).failures
        failures += [line for line in log.splitlines() if "cann double refused" in line][:1]
        if ended.returncode and name == list(logs)[-1]:
            failures.append(f"the process ended with status {ended.returncode}: {log[:2000]}")
    return entries, EXIT in logs


def sweep(samples, dtype, only=(), worker=WORKER):
    entries, is_finished = {}, False
    while not is_finished:
        job = {"samples": samples, "dtype": dtype, "only": only, "done": list(entries)}
        found, is_finished = run_worker(worker, job)
        entries |= found
    # The CPU can run no sample of the others.
    tried = {name: each for name, each in entries.items() if each != Entry()}
    native = sum(each.is_clean for each in tried.values())
    return {
        "entries": len(tried),
        "native": native,
        "native_share": round(native / max(len(tried), 1), 3),
        "comparisons": sum((Counter(each.comparisons) for each in tried.values()), Counter()),
        "failures": {name: each.failures for name, each in tried.items() if each.failures},
        "unsupported": [name for name, each in tried.items() if not each.is_supported],
        "fallbacks": {name: each.fallbacks for name, each in tried.items() if each.fallbacks},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("samples", type=int, help="the most for each entry")
    parser.add_argument("dtypes", nargs="+")
    parser.add_argument("--only", nargs="+", default=(), metavar="ENTRY")
    args = parser.parse_args()
    results = {dtype: sweep(args.samples, dtype, args.only) for dtype in args.dtypes}
    print(json.dumps(results, indent=1))
    if not all(each["entries"] for each in results.values()):
        sys.exit("No entry has such a name and dtype.")
    sys.exit(any(each["failures"] for each in results.values()))
