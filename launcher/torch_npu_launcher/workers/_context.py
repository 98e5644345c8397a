"""One attempt's workers on this node, and the interpreters that stand by for the next."""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import psutil
from torch.distributed.elastic.agent.server.api import WorkerSpec
from torch.distributed.elastic.multiprocessing import PContext, RunProcsResult
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure
from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

from torch_npu_launcher.util._waiting import SignalHandler
from torch_npu_launcher.workers import _standby
from torch_npu_launcher.workers._process_tree import Child, ProcessTree


class _Process(SubprocessHandler):
    """PyTorch's way to start a worker, with its NUMA binding, inside the process tree."""

    def __init__(self, tree: ProcessTree, *arguments: Any, pass_fds: Sequence[int] = ()) -> None:
        self._tree, self._pass_fds = tree, pass_fds
        super().__init__(*arguments)
        for file in filter(None, (self._stdout, self._stderr)):
            file.close()

    def _popen(self, args: tuple[str, ...], env: dict[str, str]) -> Child:
        streams = {"stdout": self._stdout, "stderr": self._stderr}
        return self._tree.start(args, env, pass_fds=self._pass_fds, **streams)


class StandbyPool:
    """Interpreters that have done the script's first imports, which take most of a restart."""

    def __init__(self, tree: ProcessTree, spec: WorkerSpec, is_wanted: bool) -> None:
        self._tree, self._spec = tree, spec
        is_script = spec.entrypoint == sys.executable and spec.args[:1] == ("-u",)
        # A virtual local rank changes which devices are visible.
        self._is_wanted = is_wanted and is_script and not spec.virtual_local_rank
        self._waiting: dict[int, tuple[Child, int]] = {}

    def prepare(self) -> None:
        """Starts an interpreter for each local rank, unless they wait already or cannot help."""
        spec = self._spec
        if not self._is_wanted or self._waiting:
            return
        if not _standby.leading_imports(spec.args[1]):
            self._is_wanted = False
            return
        for local_rank in range(spec.local_world_size):
            reader, writer = os.pipe()
            command = (sys.executable, ("-u", _standby.__file__, reader, *spec.args[1:]))
            rest: tuple[Any, ...] = ({}, None, None, local_rank, spec.numa_options)
            child = _Process(self._tree, *command, *rest, pass_fds=[reader]).proc
            os.close(reader)
            self._tree.keep(child)
            self._waiting[local_rank] = child, writer

    def take(self, local_rank: int, assignment: dict[str, Any]) -> Child | None:
        """Turns that rank's interpreter into a worker. None if there is no living one."""
        if local_rank not in self._waiting:
            return None
        child, writer = self._waiting.pop(local_rank)
        self._tree.keep(child, False)
        try:
            with open(writer, "w") as pipe:
                json.dump(assignment, pipe)
        except BrokenPipeError:
            return None
        return child


class WorkerContext(PContext):
    """Unlike PyTorch's context it stops nobody by itself, so the watchdog has time to speak."""

    def __init__(
        self,
        tree: ProcessTree,
        standbys: StandbyPool,
        signals: SignalHandler,
        spec: WorkerSpec,
        **options: Any,
    ) -> None:
        super().__init__(
            spec.role,
            str(spec.entrypoint),
            duplicate_stdout_filters=spec.duplicate_stdout_filters,
            duplicate_stderr_filters=spec.duplicate_stderr_filters,
            **options,
        )
        self._tree, self._standbys, self._signals = tree, standbys, signals
        self._numa_options = spec.numa_options
        self._children: dict[int, Child] = {}
        self._failures: dict[int, ProcessFailure] = {}  # In the order in which they were seen.
        self.unresponsive: Collection[int] = ()  # Local ranks that would not act on a signal.
        self.must_hurry: Callable[[], bool] = lambda: False

    def pids(self) -> dict[int, int]:
        """The workers' process ids, by local rank."""
        return {local_rank: child.pid for local_rank, child in self._children.items()}

    def running(self) -> dict[int, Child]:
        """The workers that have not exited, by local rank."""
        return {rank: child for rank, child in self._children.items() if child.poll() is None}

    def _start(self) -> None:
        self._signals.install()  # `start` has just put PyTorch's handlers in their place.
        for rank, arguments in self.args.items():
            env, stdout, stderr = self.envs[rank], self.stdouts[rank], self.stderrs[rank]
            assignment = {
                "env": env,
                "stdout": stdout,
                "stderr": stderr,
                "arguments": arguments[2:],
            }
            cold = (self.entrypoint, arguments, env, stdout, stderr, rank, self._numa_options)
            child = self._standbys.take(rank, assignment)
            self._children[rank] = child or _Process(self._tree, *cold).proc

    def _poll(self) -> RunProcsResult | None:
        running = self.running()
        for rank, child in self._children.items():
            if rank not in running and child.returncode and rank not in self._failures:
                ending = rank, child.pid, child.returncode
                try:
                    self._failures[rank] = ProcessFailure(*ending, self.error_files[rank])
                except (OSError, ValueError, LookupError, TypeError):  # Killed while writing it.
                    self._failures[rank] = ProcessFailure(*ending, "")
        if self._failures:
            return RunProcsResult(failures=dict(self._failures))
        return None if running else RunProcsResult(return_values=dict.fromkeys(self._children))

    def _close(self, death_sig: signal.Signals, timeout: int = 30) -> None:
        deadline = time.monotonic() + timeout
        for rank, child in self.running().items():
            with contextlib.suppress(psutil.Error, ProcessLookupError, PermissionError):
                is_stopped = psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
                is_unresponsive = is_stopped or rank in self.unresponsive
                os.killpg(child.pid, signal.SIGKILL if is_unresponsive else death_sig)
        while self.running() and time.monotonic() < deadline and not self.must_hurry():
            time.sleep(0.02)
        self._tree.kill_all(gently=not self.running() and death_sig != signal.SIGKILL)


def describe(rank: int, node: str, failure: ProcessFailure) -> str:
    """How a worker has ended, with the error that it recorded, if any."""
    if failure.exitcode < 0:
        ending = f"was killed by {failure.signal_name()}"
    else:
        ending = f"exited with status {failure.exitcode}"
    text = f"rank {rank} (node {node}, pid {failure.pid}) {ending}."
    recorded: Any = failure.message  # A dict if the script uses PyTorch's `@record`.
    if isinstance(recorded, dict):
        text += f"\n  {recorded.get('message', '')!s:.2000}\n  Error file: {failure.error_file}"
    return text
