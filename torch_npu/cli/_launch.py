"""Starts the ranks of a command, or a launcher of them."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import TypeVar, cast

import torch
from torch.distributed.rendezvous import rendezvous

from torch_npu._local_job import LocalJobError, Member, run_local_job
from torch_npu_watchdog.cli.errors import CommandError

ONE_MACHINE_ENV = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

_GRACE_SECONDS = 5
_T = TypeVar("_T")


def join_torchrun_job(timeout: timedelta) -> Member:
    """Connect to the store that torchrun's variables name."""
    return Member(*next(rendezvous("env://", timeout=timeout)))


def run_ranks(work: Callable[[Member], _T], ranks: int, timeout: timedelta, steps: int) -> _T:
    """Run ``work`` on ``ranks`` new processes and return what it returns on rank 0.

    Starting, each of the work's ``steps`` and ending are allowed ``timeout`` apiece. The ranks
    are forked, which spares each an import of torch, so the caller must not have used a device.
    """

    def rank_main(member: Member) -> _T:
        # Python would defer Ctrl-C during C++ calls.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        torch.set_num_threads(1)  # OpenMP read its variable before the fork.
        return work(member)

    try:
        results = run_local_job(
            rank_main,
            ranks,
            context=multiprocessing.get_context("fork"),
            env=ONE_MACHINE_ENV | {"LOCAL_WORLD_SIZE": str(ranks)},
            seconds=timeout.total_seconds() * (steps + 2),
            store_timeout=timeout,
        )
    except LocalJobError as error:
        raise CommandError(str(error)) from None
    return cast(_T, results[0])


def run_command(command: Sequence[str], timeout: timedelta, env: Mapping[str, str]) -> None:
    """Run a program that starts others, such as torchrun. Its output is shown if it fails."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(timeout.total_seconds())
            failure = f"exited with status {status}" if status else None
        except subprocess.TimeoutExpired:
            failure = f"did not finish within {timeout.total_seconds():.0f} s"
        finally:
            _stop(process)
        if failure:
            log.seek(0)
            raise CommandError(f"`{' '.join(command)}` {failure}:\n{log.read()}")


def _stop(process: subprocess.Popen[bytes]) -> None:
    # SIGTERM first: only a launcher can end the workers that it put in other process groups.
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, signal_number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
