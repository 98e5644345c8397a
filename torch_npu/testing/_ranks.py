"""Runs a function on several ranks.

Ranks are forked from a server that has imported torch once, so a job starts in a fraction of a
second. The first rank to fail ends the job, and the failure shows every rank's output.
"""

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
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import torch.distributed as dist

from torch_npu import npu
from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private import Store, TCPStore
from torch_npu_watchdog.rank import ending

_context = multiprocessing.get_context("forkserver")
# Of these, the server imports the ones that are installed.
preloaded = ["torch_npu.testing._preload", "pytest"]

_Result = TypeVar("_Result")


@dataclass
class Rank:
    """What a rank's function is given."""

    rank: int
    size: int
    store: Store

    def init(self, backend: str = "hccl", timeout: float = 60, **options: Any) -> None:
        """Joins the default group, for a rank that was started with `init=False`."""
        dist.init_process_group(
            backend,
            store=self.store,
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=timeout),
            **options,
        )

    def announce(self, name: str) -> None:
        """With `wait_for`, orders ranks without the backend under test."""
        self.store.set(f"test/{name}", "")

    def wait_for(self, *names: str) -> None:
        """Returns once some rank has announced each of the names."""
        self.store.wait([f"test/{name}" for name in names])

    def meet(self, name: str) -> None:
        """A barrier of all ranks that does not use the backend under test."""
        self.announce(f"{name}/{self.rank}")
        self.wait_for(*(f"{name}/{rank}" for rank in range(self.size)))


@dataclass
class _Job:
    function: bytes
    size: int
    nodes: Sequence[str] | None
    environment: dict[str, str]
    init: bool
    timeout: float
    folder: Path
    port: int


def run_ranks(
    function: Callable[[Rank], _Result],
    size: int,
    *,
    nodes: Sequence[str] | None = None,
    env: Mapping[str, object] | None = None,
    init: bool = True,
    timeout: float = 60,
    killed: Collection[int] = (),
    deadline: float = 240,
) -> list[_Result | None]:
    """Calls `function(Rank)` on each of `size` ranks, and returns the results by rank.

    Rank r has selected device r and, if `init`, joined an hccl group with that `timeout`. `nodes`
    gives each rank's node, as in "aab". The ranks in `killed` are expected to die. Raises
    AssertionError, with every rank's output, if another fails or `deadline` seconds pass.
    """
    if size < 1 or (nodes and len(nodes) < size):
        raise ValueError(
            f"A job needs at least one rank, and a node for each, but got size={size} and "
            f"nodes={nodes!r}." + dist_error(ErrCode.VALUE)
        )
    environment = {
        **os.environ,  # As it is now. The server has that of the first job.
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_NPU_JOB_SECRET": secrets.token_hex(),
        "WORLD_SIZE": str(size),
        **{name: str(value) for name, value in (env or {}).items()},
    }
    pickled = cloudpickle.dumps(function)
    _context.set_forkserver_preload(preloaded)
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        port = listener.getsockname()[1]
        # Here, so that it survives any rank. It owns the descriptor that it is given.
        store = TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())
        job = _Job(pickled, size, nodes, environment, init, timeout, Path(folder), port)
        ranks = [_context.Process(target=_rank_main, args=(rank, job)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            problem = _join_ranks(ranks, killed, time.monotonic() + deadline)
        finally:
            for process in ranks:
                if process.pid is not None:
                    process.kill()
                    process.join(10)
            del store
        if problem:
            logs = (
                f"----- rank {rank}\n{Path(folder, f'{rank}.log').read_text(errors='replace')}"
                for rank in range(size)
            )
            raise AssertionError("\n".join((problem, *logs)))
        return [
            None if rank in killed else pickle.loads(Path(folder, f"{rank}.result").read_bytes())
            for rank in range(size)
        ]


def _join_ranks(ranks: Sequence[Any], killed: Collection[int], deadline: float) -> str | None:
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while set(running.values()) - set(killed):
        ended = multiprocessing.connection.wait(list(running), max(0, deadline - time.monotonic()))
        if not ended:
            for rank in running.values():
                os.kill(ranks[rank].pid, signal.SIGUSR2)  # Prints the rank's stacks.
            time.sleep(1)
            return f"ranks {sorted(running.values())} did not finish in time"
        for rank in map(running.pop, ended):
            ranks[rank].join()
            if (ranks[rank].exitcode != 0) != (rank in killed):
                time.sleep(0.3)  # The others may be about to say what they saw.
                return f"rank {rank} ended with status {ranks[rank].exitcode}"
    return None


def _rank_main(rank: int, job: _Job) -> None:
    log = os.open(job.folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_end_with_test_process, daemon=True).start()
    os.environ.clear()
    os.environ.update(job.environment, RANK=str(rank), LOCAL_RANK=str(rank))
    if job.nodes:
        os.environ["TORCH_NPU_NODE_ID"] = job.nodes[rank]
    try:
        me = Rank(rank, job.size, TCPStore("127.0.0.1", job.port, timeout=timedelta(seconds=120)))
        if job.init:
            npu.set_device(rank)
            me.init(timeout=job.timeout)
        result = pickle.loads(job.function)(me)
        (job.folder / f"{rank}.result").write_bytes(pickle.dumps(result))
        if dist.is_initialized():
            dist.destroy_process_group()
        ending.forget_unheard_verdict()  # A test may plant a fault that only some ranks meet.
    except BaseException:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)


def _end_with_test_process() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)
