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
from torch_npu_launcher.workers._links import WorkerLink
from torch_npu_launcher.workers._process_tree import Child, ProcessTree
from torch_npu_launcher.workers._survivors import Survivors

_UNWINDING_SECONDS = 10  # Unless the workers are given longer to stop.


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
        """Starts an interpreter for each local rank that has none, unless they cannot help."""
        spec = self._spec
        if not self._is_wanted or len(self._waiting) == spec.local_world_size:
            return
        if not _standby.leading_imports(spec.args[1]):
            self._is_wanted = False
            return
        for local_rank in set(range(spec.local_world_size)).difference(self._waiting):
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
        survivors: Survivors,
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
        self._survivors, self._numa_options = survivors, spec.numa_options
        self._children: dict[int, Child] = {}
        self._failures: dict[int, ProcessFailure] = {}  # In the order in which they were seen.
        self.unresponsive: Collection[int] = ()  # Local ranks that would not act on a signal.
        self.wanted: Collection[int] = ()  # Local ranks that `close` keeps, if they unwind.
        self.saving: Collection[int] = ()  # The pids of those that have a `MemoryCheckpoint`.
        self.must_hurry: Callable[[], bool] = lambda: False

    def pids(self) -> dict[int, int]:
        """The workers' process ids, by local rank."""
        return {local_rank: child.pid for local_rank, child in self._children.items()}

    def running(self) -> dict[int, Child]:
        """The workers that have not exited, by local rank."""
        return {rank: child for rank, child in self._children.items() if child.poll() is None}

    def links(self) -> dict[int, WorkerLink]:
        """Those of the workers that are in a `restartable` function, by local rank."""
        by_pid = self._survivors.links.current()
        return {
            rank: by_pid[each.pid] for rank, each in self.running().items() if each.pid in by_pid
        }

    def raised(self) -> dict[int, str]:
        """The errors of those whose function has failed, by local rank."""
        return {rank: link.failure for rank, link in self.links().items() if link.failure}

    def _start(self) -> None:
        self._signals.install()  # `start` has just put PyTorch's handlers in their place.
        self._survivors.dismiss(unless_fit_for=self.envs)
        for rank, arguments in self.args.items():
            env, stdout, stderr = self.envs[rank], self.stdouts[rank], self.stderrs[rank]
            assignment = {
                "env": env,
                "stdout": stdout,
                "stderr": stderr,
                "arguments": arguments[2:],
            }
            cold = (self.entrypoint, arguments, env, stdout, stderr, rank, self._numa_options)
            child = self._survivors.take(rank, assignment) or self._standbys.take(rank, assignment)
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
        begun, links = time.monotonic(), self.links()
        unwinding = {rank: link for rank, link in links.items() if rank in self.wanted}
        for rank, child in self.running().items():
            if rank in unwinding:
                unwinding[rank].stop()
            else:
                self._end(rank, child, links.get(rank), death_sig)
        while not self.must_hurry():
            links, waited = self.links(), time.monotonic() - begun
            for rank in unwinding.keys() - links.keys():  # Its function has returned.
                if (link := unwinding.pop(rank)) and rank in self.running():
                    self._end(rank, self._children[rank], link, death_sig)
            is_unwinding = not all(link.is_ready for link in unwinding.values())
            is_ending = bool(self.running().keys() - unwinding.keys())
            limit = max(timeout, _UNWINDING_SECONDS * is_unwinding)
            if waited >= limit or not (is_unwinding or is_ending):
                break
            time.sleep(0.02)
        kept = {rank: link for rank, link in unwinding.items() if link.is_ready}
        for rank, link in kept.items():
            self._survivors.add(rank, self._children[rank], link, self.envs[rank])
        self._tree.kill_all(
            gently=self.running().keys() <= kept.keys() and death_sig != signal.SIGKILL
        )

    def _end(
        self, rank: int, child: Child, link: WorkerLink | None, number: signal.Signals
    ) -> None:
        with contextlib.suppress(psutil.Error, ProcessLookupError, PermissionError):
            is_stopped = psutil.Process(child.pid).status() == psutil.STATUS_STOPPED
            if is_stopped or rank in self.unresponsive:
                number = signal.SIGKILL
            # One that has failed is about to print its traceback and exit.
            if number == signal.SIGKILL or not (link and link.failure):
                # Its DataLoader's processes must last until it has saved. `kill_all` ends them.
                is_saving = number == signal.SIGTERM and child.pid in self.saving
                (os.kill if is_saving else os.killpg)(child.pid, number)
        if link:
            link.close()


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
