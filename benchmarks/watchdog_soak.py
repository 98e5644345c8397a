"""Count the watchdog's false alarms in healthy jobs of 8 ranks on loaded cores.

The jobs have long checkpoints on one rank, pipeline stages that wait by design and ranks that
finish at different times, and each is stopped and continued as a whole. They take turns on one and
two nodes, with and without torchrun. The limits are tighter than the defaults, so that checkpoints
and stops outlast them. The exit status is 1 if a floor is missed.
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

import watchdog_soak_rank
from load import busy_loops
from outcome import against, run_benchmark
from watchdog_job import START_SECONDS, Job, start_job, wait_until

LIMIT_SECONDS = 10
SETTINGS = dict.fromkeys(
    ("TORCH_HCCL_STALL_WARN_SEC", "TORCH_HCCL_HEARTBEAT_TIMEOUT_SEC"), str(LIMIT_SECONDS)
)
JOB_SECONDS = 110
# Nodes, whether under torchrun, and a stop that outlasts the heartbeat limit or the timeout.
JOBS = (
    ("aaaabbbb", False, LIMIT_SECONDS + 2),
    ("aaaaaaaa", True, LIMIT_SECONDS + 2),
    ("aaaabbbb", True, watchdog_soak_rank.TIMEOUT_SECONDS + 2),
    ("aaaaaaaa", False, watchdog_soak_rank.TIMEOUT_SECONDS + 2),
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
    return exited_well and len(job.notes("finished")) == watchdog_soak_rank.RANKS


def incidents_of(job: Job) -> list[dict[str, Any]]:
    # A file can be rewritten, and a callback can be cut short, so both count.
    every = job.notes("incident") + job.incidents()
    return list({(each["number"], each["kind"], each["fatal"]): each for each in every}.values())


def main() -> bool:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=10, help="least length of the soak")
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
    for nodes, torchrun, stop_for in itertools.cycle(JOBS):
        seconds = min(JOB_SECONDS, start + args.minutes * 60 - time.monotonic())
        if seconds <= 0:
            break
        command = [watchdog_soak_rank.__file__, str(choices.randrange(2**32)), str(seconds)]
        with busy_loops(cores), start_job(command, nodes, torchrun, SETTINGS) as job:
            finished = soak(job, seconds, choices.uniform(0, seconds / 2), stop_for)
            incidents = incidents_of(job)
            phases.update(each["name"] for each in job.notes("phase") if each["rank"] == 0)
            jobs += 1
            outcome = "finished"
            if not finished or any(each["fatal"] for each in incidents):
                ended_wrongly += 1
                outcome = f"ENDED WRONGLY\n{job.output()}"
        launcher = "torchrun" if torchrun else "forked"
        print(f"job {jobs} ({nodes}, {launcher}, {stop_for} s stop): {outcome}", file=sys.stderr)
        for incident in incidents:
            warnings[incident["kind"]] += 1
            # A rank that keeps the others waiting past the stall limit is rightly named.
            print(
                incident["summary" if incident["kind"] == "stalled" else "report"], file=sys.stderr
            )

    minutes = (time.monotonic() - start) / 60
    print(
        f"{jobs} jobs of 8 ranks in {minutes:.1f} minutes, on {cores} cores with {cores} busy loops"
    )
    print(f"{phases['checkpoint']} checkpoints, {phases['pipeline']} pipeline phases, {jobs} stops")
    stalls = warnings.pop("stalled", 0)
    counts = {
        "jobs ended wrongly": ended_wrongly,
        "called frozen or unreachable": warnings.pop("frozen", 0) + warnings.pop("unreachable", 0),
        "called a straggler": warnings.pop("straggler", 0),
        "other false alarms": warnings.total(),
    }
    for label, count in counts.items():
        print(f"{label:<30}{count:4}  {against('floor 0', count == 0)}")
    print(f"{'stall warnings':<30}{stalls:4}  (one is due for each checkpoint)")
    return not any(counts.values())


if __name__ == "__main__":
    run_benchmark(main)
