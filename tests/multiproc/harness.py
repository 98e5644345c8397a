"""Runs a function on several ranks.

Ranks are forked from a server that has imported torch once, so a job starts in a fraction of a
second. The first rank to fail ends the job, and the failure shows every rank's output.
"""

import faulthandler
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from unittest import mock

import cloudpickle
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_PRELOAD = ["torch", "torch._dynamo", "torch.distributed.fsdp", "pytest"]
_context.set_forkserver_preload(_PRELOAD)


@dataclass
class Rank:
    """What a rank's function is given."""

    rank: int
    size: int
    store: dist.Store

    def init(self, backend="hccl", timeout=60, **options):
        dist.init_process_group(
            backend,
            store=self.store,
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=timeout),
            **options,
        )

    def announce(self, name):
        """With `wait_for`, orders ranks without the backend under test."""
        self.store.set(f"test/{name}", "")

    def wait_for(self, *names):
        self.store.wait([f"test/{name}" for name in names])

    def meet(self, name):
        self.announce(f"{name}/{self.rank}")
        self.wait_for(*(f"{name}/{rank}" for rank in range(self.size)))


def run_ranks(
    function, size, *, nodes=None, env=None, init=True, timeout=60, killed=(), deadline=240
):
    """Calls `function(Rank)` on each of `size` ranks, and returns the results by rank.

    Rank r has selected device r and, if `init`, joined an hccl group with that `timeout`. `nodes`
    gives each rank's node, as in "aab". The ranks in `killed` are expected to die.
    """
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        port = listener.getsockname()[1]
        # Here, so that it survives any rank. It owns the descriptor that it is given.
        store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())
        job = cloudpickle.dumps(function), size, port, nodes, env or {}, init, timeout
        ranks = [
            _context.Process(target=_rank_main, args=(rank, Path(folder), *job))
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            problem = _watch(ranks, killed, time.monotonic() + deadline)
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


@contextmanager
def preloading(module):
    """Inside, ranks come from a server that has also imported `module`. Other ranks never do."""
    server = multiprocessing.forkserver._forkserver
    server._stop()
    server.set_forkserver_preload([*_PRELOAD, module])
    try:
        # Older Pythons do not hand sys.path to the server.
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            server.ensure_running()
        yield
    finally:
        server._stop()
        server.set_forkserver_preload(_PRELOAD)


def _watch(ranks, killed, deadline):
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while set(running.values()) - set(killed):
        ended = multiprocessing.connection.wait(running, max(0, deadline - time.monotonic()))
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


def _rank_main(rank, folder, function, size, port, nodes, env, init, timeout):
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_end_with_test_process, daemon=True).start()
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **env}, RANK=str(rank), LOCAL_RANK=str(rank))
    if nodes:
        os.environ["TORCH_NPU_NODE_ID"] = nodes[rank]
    try:
        me = Rank(rank, size, dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=120)))
        if init:
            torch.npu.set_device(rank)
            me.init(timeout=timeout)
        result = pickle.loads(function)(me)
        (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)


def _end_with_test_process():
    multiprocessing.parent_process().join()
    os._exit(1)
