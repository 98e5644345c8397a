"""Count the watchdog's false alarms in healthy jobs of 8 ranks on loaded cores.

The jobs have long checkpoints on one rank, pipeline stages that wait by design and ranks that
finish at different times, and each is stopped and continued as a whole. They take turns on hccl and
Gloo, on one to four nodes, with and without torchrun. The limits are tighter than the defaults, so
that checkpoints and stops outlast them. The exit status is 1 if a floor is missed.
"""

import argparse
import itertools
import os
import random
import signal
import sys
import time
from collections import Counter
from typing import Any

from benchmarks.load import busy_loops
from benchmarks.outcome import against, run_benchmark
from benchmarks.watchdog import soak_rank
from benchmarks.watchdog.job import START_SECONDS, Job, start_job, wait_until

LIMIT_SECONDS = 10
SETTINGS = dict.fromkeys(
    ("TORCH_HCCL_STALL_WARN_SEC", "TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC"), str(LIMIT_SECONDS)
) | {"TORCH_NPU_WATCHDOG": "all"}
JOB_SECONDS = 110
# Backend, nodes, whether under torchrun, and a stop that outlasts the heartbeat limit or the
# timeout. Gloo's own timeout runs on during a stop, so its jobs get the short one.
JOBS = (
    ("hccl", "aaaabbbb", False, LIMIT_SECONDS + 2),
    ("gloo", "aaaaaaaa", True, LIMIT_SECONDS + 2),
    ("hccl", "aaaaaaaa", True, LIMIT_SECONDS + 2),
    ("gloo", "aabbccdd", False, LIMIT_SECONDS + 2),
    ("hccl", "aaaabbbb", True, soak_rank.TIMEOUT_SECONDS + 2),
    ("gloo", "aaaabbbb", False, LIMIT_SECONDS + 2),
    ("hccl", "aabbccdd", False, soak_rank.TIMEOUT_SECONDS + 2),
    ("gloo", "aaaaaaaa", False, LIMIT_SECONDS + 2),
)


def soak(job: Job, seconds: float, stop_after: float, stop_for: float) -> bool:
    """See the job through, and return whether all its ranks finished."""
    wait_until(lambda: job.notes("phase") or job.has_ended(), START_SECONDS)
    if not wait_until(job.has_ended, stop_after):
        job.send_signal(signal.SIGSTOP)
        time.sleep(stop_for)
        job.send_signal(signal.SIGCONT)
    wait_until(job.has_ended, seconds + 120)
    exited_well = all(child.exitcode == 0 for child in job.children)
    return exited_well and len(job.notes("finished")) == soak_rank.RANKS


def incidents_of(job: Job) -> list[dict[str, Any]]:
    # A file can be rewritten, and a callback can be cut short, so both count.
    every = job.notes("incident") + job.incidents()
    return list({(each["number"], each["kind"], each["fatal"]): each for each in every}.values())


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--busy-loops", type=int, default=len(os.sched_getaffinity(0)), help="load")
    parser.add_argument("--minutes", type=float, default=60, help="least length of the soak")
    parser.add_argument("--seed", type=int, default=0, help="seed of who waits, and when")
    args = parser.parse_args()
    if not 0 < args.minutes < float("inf"):
        parser.error(f"--minutes must be positive, not {args.minutes}")

    cores = len(os.sched_getaffinity(0))
    choices = random.Random(args.seed)
    start = time.monotonic()
    jobs = ended_wrongly = 0
    warnings: Counter[str] = Counter()
    phases: Counter[str] = Counter()
    for backend, nodes, torchrun, stop_for in itertools.cycle(JOBS):
        seconds = min(JOB_SECONDS, start + args.minutes * 60 - time.monotonic())
        if seconds <= 0:
            break
        seed = choices.randrange(2**32)
        command = [soak_rank.__file__, backend, str(seed), str(seconds)]
        with busy_loops(args.busy_loops), start_job(command, nodes, torchrun, SETTINGS) as job:
            finished = soak(job, seconds, choices.uniform(0, seconds / 2), stop_for)
            incidents = incidents_of(job)
            phases.update(each["name"] for each in job.notes("phase") if each["rank"] == 0)
            sleepers = {each["rank"] for each in job.notes("sleep")}
            jobs += 1
            outcome = "finished"
            if not finished or any(each["fatal"] for each in incidents):
                ended_wrongly += 1
                outcome = f"ENDED WRONGLY\n{job.output()}"
        launcher = "torchrun" if torchrun else "forked"
        shape = f"{backend}, {nodes}, {launcher}, {stop_for} s stop"
        print(f"job {jobs} ({shape}): {outcome}", file=sys.stderr)
        for incident in incidents:
            # A rank that keeps the others waiting past the stall limit is rightly named.
            is_due = incident["kind"] == "stalled" and set(incident["culprit_ranks"]) <= sleepers
            warnings["due" if is_due else incident["kind"]] += 1
            print(incident["summary" if is_due else "report"], file=sys.stderr)

    minutes = (time.monotonic() - start) / 60
    print(
        f"{jobs} jobs of 8 ranks in {minutes:.1f} minutes,"
        f" on {cores} cores with {args.busy_loops} busy loops"
    )
    print(f"{phases['checkpoint']} checkpoints, {phases['pipeline']} pipeline phases, {jobs} stops")
    stalls = warnings.pop("due", 0)
    counts = {
        "jobs ended wrongly": ended_wrongly,
        "called frozen or unreachable": warnings.pop("frozen", 0) + warnings.pop("unreachable", 0),
        "called a straggler": warnings.pop("straggler", 0),
        "other false alarms": warnings.total(),
    }
    for label, count in counts.items():
        print(f"{label:<30}{count:4}  {against('floor 0', count == 0)}")
    print(f"{'stall warnings':<30}{stalls:4}  (of ranks that did keep the others waiting)")
    return not any(counts.values())


if __name__ == "__main__":
    run_benchmark(main)
