"""Starts the jobs of the watchdog benchmarks, and collects what their ranks note down."""

import atexit
import contextlib
import json
import multiprocessing
import os
import resource
import runpy
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil
import torch
from torch._C._distributed_c10d import TCPStore

from torch_npu._local_job import LOOPBACK
from torch_npu.cli._launch import ONE_MACHINE_ENV

START_SECONDS = 180
_FOLDER_VARIABLE = "WATCHDOG_BENCHMARK_FOLDER"

# Ranks and torchrun's agents are forked from a server that has imported torch, which saves
# seconds each. The workers of torchrun are new interpreters, as always.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch.distributed.run", "torch_npu.cli"])
# Starting a process polls all the others, which is not safe while another thread does.
_POLLING = threading.Lock()


def note(event: str, **fields: object) -> None:
    """Tell the benchmark, from a rank. All ranks are on this machine, so they share a clock."""
    line = {"event": event, "rank": int(os.environ["RANK"]), "time": time.time(), **fields}
    with Path(os.environ[_FOLDER_VARIABLE], "notes").open("ab", buffering=0) as file:
        file.write(json.dumps(line).encode() + b"\n")


def wait_for_all_ranks() -> dict[int, int]:
    """Wait until all ranks have started, however long imports take, and return their pids."""
    note("started", pid=os.getpid())
    folder, size = Path(os.environ[_FOLDER_VARIABLE]), int(os.environ["WORLD_SIZE"])
    if not wait_until(lambda: len(_notes(folder, "started")) == size, START_SECONDS):
        raise TimeoutError("the other ranks did not start")
    return {each["rank"]: each["pid"] for each in _notes(folder, "started")}


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)
    return True


def _notes(folder: Path, event: str) -> list[dict[str, Any]]:
    whole_lines = (folder / "notes").read_text().split("\n")[:-1]
    return [each for each in map(json.loads, whole_lines) if each["event"] == event]


@dataclass
class Job:
    folder: Path
    children: dict[BaseProcess, str]  # With the letters of their nodes.

    def notes(self, event: str) -> list[dict[str, Any]]:
        return _notes(self.folder, event)

    def incidents(self) -> list[dict[str, Any]]:
        """The incident files, each with the letter of its `node` and the time it was `written`."""
        return [
            json.loads(path.read_text())
            | {"node": path.parent.name, "written": path.stat().st_mtime}
            for path in self.folder.glob("*/incident-*.json")
        ]

    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    def has_ended(self, node: str | None = None) -> bool:
        """Whether the whole job has, or its part on one node."""
        return not any(node in (self.children[child], None) for child in self._running())

    def _running(self) -> list[BaseProcess]:
        with _POLLING:
            return [child for child in self.children if child.is_alive()]

    def send_signal(self, number: signal.Signals) -> None:
        """Signal every process of the job, torchrun included."""
        processes = []
        for child in self._running():
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(child.pid)
                processes += [process, *process.children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


@contextlib.contextmanager
def start_job(
    command: Sequence[str], nodes: str, torchrun: bool, settings: Mapping[str, str]
) -> Iterator[Job]:
    """Run a script on one rank per letter of ``nodes``, as in "aabb", until the block ends.

    Under torchrun each node has its own agent, and the first one hosts the store. Otherwise
    rank 0 does. Each node has its own incident folder.
    """
    with tempfile.TemporaryDirectory(prefix="watchdog-") as folder:
        job = Job(Path(folder), {})
        for name in ("notes", "output"):
            Path(folder, name).touch()
        try:
            with socket.create_server((LOOPBACK, 0)) as listener:
                port = listener.getsockname()[1]
                env = {**ONE_MACHINE_ENV, **settings, "TMPDIR": folder, _FOLDER_VARIABLE: folder}
                env["PYTHONPATH"] = str(Path(__file__).parents[2])  # For torchrun's workers.
                launches = (_agents if torchrun else _ranks)(command, nodes, port)
                for index, (node, argv, place) in enumerate(launches):
                    place["TORCH_NPU_NODE_ID"] = node
                    place["TORCH_NPU_INCIDENT_DIR"] = str(job.folder / node)
                    arguments = argv, env | place, None if index else listener
                    child = CONTEXT.Process(target=_run_program, args=arguments)
                    with _POLLING:
                        child.start()
                    job.children[child] = node
            yield job
        finally:
            job.send_signal(signal.SIGKILL)
            wait_until(job.has_ended, 10)


_Launch = tuple[str, list[str], dict[str, str]]


def _ranks(command: Sequence[str], nodes: str, port: int) -> Iterator[_Launch]:
    for rank, node in enumerate(nodes):
        place = {
            "RANK": rank,
            "WORLD_SIZE": len(nodes),
            "LOCAL_RANK": nodes[:rank].count(node),
            "LOCAL_WORLD_SIZE": nodes.count(node),
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": port,
        }
        yield node, list(command), {name: str(value) for name, value in place.items()}


def _agents(command: Sequence[str], nodes: str, port: int) -> Iterator[_Launch]:
    letters = list(dict.fromkeys(nodes))
    for index, node in enumerate(letters):
        options = [f"--nnodes={len(letters)}", f"--node-rank={index}"]
        options += [f"--nproc-per-node={nodes.count(node)}"]
        options += [f"--master-addr={LOOPBACK}", f"--master-port={port}"]
        yield node, ["torchrun", *options, *command], {}


def _run_program(argv: list[str], env: dict[str, str], listener: socket.socket | None) -> None:
    os.environ.update(env)
    tempfile.tempdir = None
    torch.set_num_threads(1)  # OpenMP read its variable before the fork.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    output = os.open(Path(env[_FOLDER_VARIABLE], "output"), os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if listener:
        # PyTorch shares this server. One of its own would listen on every interface.
        port = listener.getsockname()[1]
        _server = TCPStore(
            LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
        )
    sys.argv = argv
    try:
        if argv[0] == "torchrun":
            from torch.distributed.run import main

            main()
        else:
            runpy.run_path(argv[0], run_name="__main__")
    except Exception as error:
        # End as an interpreter does, which multiprocessing leaves out.
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()
