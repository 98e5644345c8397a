"""Starts ranks on this machine, and sees to it that they end."""

import contextlib
import os
import pickle
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar, cast

import torch
from torch.distributed.rendezvous import rendezvous
from torch.multiprocessing.spawn import ProcessException, start_processes

from torch_npu._torch_private import Store, TCPStore
from torch_npu_watchdog.cli.errors import CommandError

LOOPBACK = "127.0.0.1"
ONE_MACHINE_ENV = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

_GRACE_SECONDS = 5
_T = TypeVar("_T")


@dataclass(frozen=True)
class Member:
    """A process's place in its job."""

    store: Store
    rank: int
    ranks: int


def join_torchrun_job(timeout: timedelta) -> Member:
    """Connect to the store that torchrun's variables name."""
    return Member(*next(rendezvous("env://", timeout=timeout)))


def run_ranks(work: Callable[[Member], _T], ranks: int, timeout: timedelta, steps: int) -> _T:
    """Run ``work`` on ``ranks`` new processes and return what it returns on rank 0.

    Starting, each of the work's ``steps`` and ending are allowed ``timeout`` apiece. The ranks
    are forked, which spares each an import of torch, so the caller must not have used a device.
    """
    limit = timeout.total_seconds() * (steps + 2)
    deadline = time.monotonic() + limit
    secret = secrets.token_hex()
    with socket.create_server((LOOPBACK, 0)) as listener, tempfile.TemporaryFile() as outcome:

        def rank_main(rank: int) -> None:
            # Ctrl-C and the parent's death come as SIGINT, which Python defers during C++ calls.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            os.environ["TORCH_NPU_JOB_SECRET"] = secret
            result = work(_join_local_job(listener, rank, ranks, timeout))
            if rank == 0:
                pickle.dump(result, outcome)
                outcome.flush()

        job = start_processes(rank_main, nprocs=ranks, join=False, daemon=True, start_method="fork")
        try:
            while not job.join(1, grace_period=1):  # poll() cannot wait for 25 days at once.
                if time.monotonic() >= deadline:
                    raise CommandError(f"the ranks did not finish within {limit:.0f} s")
        except ProcessException as error:
            raise CommandError(f"rank {error.error_index} failed: {error.msg.strip()}") from None
        finally:
            for process in job.processes:
                process.kill()
            for process in job.processes:
                process.join(_GRACE_SECONDS)
        outcome.seek(0)
        return cast(_T, pickle.load(outcome))


def _join_local_job(listener: socket.socket, rank: int, ranks: int, timeout: timedelta) -> Member:
    port = listener.getsockname()[1]
    os.environ.update(ONE_MACHINE_ENV, MASTER_ADDR=LOOPBACK, MASTER_PORT=str(port))
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)))
    torch.set_num_threads(1)  # OpenMP read its variable before the fork.
    # Left to open a socket of its own, the store would listen on every interface.
    listen_fd = listener.detach() if rank == 0 else None
    store = TCPStore(LOOPBACK, port, ranks, rank == 0, timeout, master_listen_fd=listen_fd)
    return Member(store, rank, ranks)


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
