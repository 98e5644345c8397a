"""``torch-npu check``: runs a job without a card, and says what would go wrong on one."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import psutil

from torch_npu._check import report, text
from torch_npu._check.log import LogFolder
from torch_npu._local_job import end_with_parent
from torch_npu.cli import _options
from torch_npu_watchdog.cli.errors import UsageError

_GRACE_SECONDS = 30  # torchrun gives its workers as long.


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Register ``check`` and its options."""
    parser = commands.add_parser(
        "check",
        help="run a job on the CPU, and list what would fail or be slow on a card",
        usage="%(prog)s [--json] [--memory SIZE] -- COMMAND ...",
        description="Run a command on the host driver, with strict mode and the sanitizer, and"
        " list by source line what an Ascend 910B would refuse, data races, operators that would"
        " fall back to the CPU, waits of the host inside the step, float64, and peak memory. The"
        " exit status is 0 if nothing would fail.",
    )
    parser.set_defaults(run=_run)
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and send the job's output to stderr"
    )
    parser.add_argument(
        "--memory",
        type=_options.byte_size,
        default=report.CARD_MEMORY,
        metavar="SIZE",
        help="the card's memory (default: 64GiB; a 910B4 has 32GiB)",
    )
    parser.add_argument("job", nargs=argparse.REMAINDER, metavar="COMMAND", help="the job")


def _run(args: argparse.Namespace) -> int:
    command = args.job[1:] if args.job[:1] == ["--"] else args.job
    if not command:
        raise UsageError("give the job after --, as in: torch-npu check -- python train.py")
    with tempfile.TemporaryDirectory(prefix="torch-npu-check-") as path:
        folder = LogFolder(Path(path))
        status = _run_job(command, folder.environment(), to_stderr=args.json)
        found = report.summarize(folder.logs(), status, args.memory)
    if args.json:
        print(msgspec.json.format(msgspec.json.encode(found).decode()))
    else:
        print("\n" + text.format_report(found))
    return 0 if found.passed else 1


def _run_job(command: list[str], env: dict[str, str], to_stderr: bool) -> int:
    """Gives the status as a shell would. Ctrl-C and SIGTERM end the job, and not the report."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        job = subprocess.Popen(
            command,
            env=os.environ | env,
            stdout=sys.stderr if to_stderr else None,
            preexec_fn=lambda: end_with_parent(signal.SIGTERM),
        )
    except OSError as error:
        raise UsageError(f"cannot start {command[0]!r}: {error.strerror}") from None
    try:
        status = job.wait()
    except KeyboardInterrupt:
        _stop(job)
        return 128 + signal.SIGINT
    return status if status >= 0 else 128 - status


def _stop(job: subprocess.Popen[bytes]) -> None:
    if job.poll() is not None:
        return
    root = psutil.Process(job.pid)
    processes = [root, *root.children(recursive=True)]
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        with contextlib.suppress(KeyboardInterrupt):
            _, processes = psutil.wait_procs(processes, _GRACE_SECONDS)
