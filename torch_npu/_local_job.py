"""Runs a function on several ranks of this machine, and sees to it that they end."""

import ctypes
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import secrets
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.context import ForkContext, ForkServerContext
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar

from torch_npu._torch_private import Store, TCPStore

LOOPBACK = "127.0.0.1"

_PR_SET_PDEATHSIG = 1
_REAP_SECONDS = 10
_Result = TypeVar("_Result")


class LocalJobError(Exception):
    """A rank has failed, or the job is late. The text has what the ranks left to show why."""


@dataclass(frozen=True)
class Member:
    """A process's place in its job."""

    store: Store
    rank: int
    ranks: int


@dataclass(frozen=True)
class _Job:
    work: Callable[[Member], object]
    ranks: int
    environment: dict[str, str]
    store_timeout: timedelta
    captures_output: bool
    folder: Path
    port: int

    def log(self, rank: int) -> Path:
        return self.folder / f"{rank}.log"

    def result(self, rank: int) -> Path:
        return self.folder / f"{rank}.result"


def run_local_job(
    work: Callable[[Member], _Result],
    ranks: int,
    *,
    context: ForkContext | ForkServerContext,
    env: Mapping[str, str],
    seconds: float,
    store_timeout: timedelta,
    captures_output: bool = False,
    killed: Collection[int] = (),
) -> list[_Result | None]:
    """Returns what `work` returns on each rank, and None for those in `killed`, which must die.

    The first other rank to fail ends the job.
    """
    environment = {
        **os.environ,  # As it is now. A fork server has that of its first job.
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_NPU_JOB_SECRET": secrets.token_hex(),
        "WORLD_SIZE": str(ranks),
        **env,
    }
    # Left to open a socket of its own, the store would listen on every interface.
    with tempfile.TemporaryDirectory() as folder, socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
        job = _Job(work, ranks, environment, store_timeout, captures_output, Path(folder), port)
        processes = [context.Process(target=_rank_main, args=(job, rank)) for rank in range(ranks)]
        store = None
        try:
            for rank, process in enumerate(processes):
                job.log(rank).touch()
                process.start()
            # Here, so that it survives any rank, and only now, so that no thread of it is forked.
            store = TCPStore(LOOPBACK, port, None, True, master_listen_fd=listener.detach())
            problem = _join(processes, killed, seconds)
        finally:
            _kill(processes)
            del store
        if problem:
            logs = {rank: job.log(rank).read_text(errors="replace") for rank in range(ranks)}
            shown = (f"----- rank {rank}\n{log}" for rank, log in logs.items() if log)
            raise LocalJobError("\n".join((problem, *shown)).rstrip())
        return [
            None if rank in killed else pickle.loads(job.result(rank).read_bytes())
            for rank in range(ranks)
        ]


def _join(processes: Sequence[BaseProcess], killed: Collection[int], seconds: float) -> str | None:
    """Waits for the ranks that are to survive, and returns what went wrong."""
    deadline = time.monotonic() + seconds
    running = {process.sentinel: rank for rank, process in enumerate(processes)}
    while set(running.values()) - set(killed):
        # A second at a time, because poll() cannot wait for 25 days.
        ended = multiprocessing.connection.wait(list(running), 1)
        for rank in [running.pop(each) for each in list(running) if each in ended]:
            processes[rank].join()
            if (processes[rank].exitcode != 0) != (rank in killed):
                time.sleep(0.3)  # The others may be about to say what they saw.
                return f"rank {rank} ended with status {processes[rank].exitcode}"
        if not ended and time.monotonic() >= deadline:
            for rank in running.values():
                _ask_for_stacks(processes[rank])
            time.sleep(1)
            return f"ranks {sorted(running.values())} did not finish within {seconds:g} s"
    return None


def _ask_for_stacks(process: BaseProcess) -> None:
    if process.pid is not None and process.is_alive():
        os.kill(process.pid, signal.SIGUSR2)


def _kill(processes: Sequence[BaseProcess]) -> None:
    started = [process for process in processes if process.pid is not None]
    for process in started:
        process.kill()
    for process in started:
        process.join(_REAP_SECONDS)


def _rank_main(job: _Job, rank: int) -> None:
    log = os.open(job.log(rank), os.O_WRONLY | os.O_APPEND)
    if job.captures_output:
        os.dup2(log, 1)
        os.dup2(log, 2)
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR2, log)
    try:
        _end_with_caller()
        os.environ.clear()
        os.environ.update(job.environment, RANK=str(rank), LOCAL_RANK=str(rank))
        store = TCPStore(LOOPBACK, job.port, timeout=job.store_timeout)
        job.result(rank).write_bytes(pickle.dumps(job.work(Member(store, rank, job.ranks))))
    except BaseException:
        os.write(log, traceback.format_exc().encode(errors="backslashreplace"))
        sys.stdout.flush()
        os._exit(1)


def end_with_parent(signal_number: int = signal.SIGKILL) -> None:
    """Has the kernel signal this process when its parent ends, which needs no GIL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)


def _end_with_caller() -> None:
    end_with_parent()  # The thread is for a rank whose parent is a fork server.

    def wait_for_caller() -> None:
        if caller := multiprocessing.parent_process():
            caller.join()
        os._exit(1)

    threading.Thread(target=wait_for_caller, daemon=True).start()
