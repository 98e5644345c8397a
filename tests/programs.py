"""Runs whole programs, for what depends on how a process starts or ends, and waits for things.

A test that needs something to have happened uses `eventually`. Where time itself is the point, it
uses one of the helpers below that, whose name says why.
"""

import contextlib
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

CHECKOUT = Path(__file__).parent.parent
SAMPLES = CHECKOUT / "tests" / "samples"


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    def __str__(self):
        return f"exit status {self.status}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"


def eventually(probe, what="a true result", timeout=60):
    """The first true result of `probe()`.

    `what` names the awaited thing in the failure. A function is called for the name only then.
    """
    deadline, pause = time.monotonic() + timeout, 0.002
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(pause := min(2 * pause, 0.05))
    return result


def wait_for_exit(pid):
    """Until its parent has collected it, too."""
    eventually(lambda: not psutil.pid_exists(pid), f"the end of process {pid}")


def work_for(seconds):
    """Stands for computation or I/O, and takes no core."""
    time.sleep(seconds)


def be_late(seconds):
    """Keeps the peers waiting, as the fault that a test plants."""
    time.sleep(seconds)


def quiet_period(seconds):
    """Gives something that must not happen, such as a timeout or a verdict, the time to."""
    time.sleep(seconds)


def stall_until_killed():
    time.sleep(600)  # No test lasts longer, and a process that one has lost must end too.
    raise AssertionError("nobody has killed this process")


def debian_program(name, target=None):
    """Finds a program that `make TARGET` unpacks."""
    target = target or name
    path = shutil.which(name, path=CHECKOUT / "build" / target) or shutil.which(name)
    if path is None:
        (pytest.fail if os.getenv("CI") else pytest.skip)(f"no {name}: run `make {target}`")
    return path


def free_port():
    """A port that stays free until its user binds it, which may be seconds later.

    It lies below those that the kernel hands out. Its name, held until this process ends, keeps
    the other test processes off it.
    """
    for port in random.SystemRandom().sample(range(10_000, 16_000), 1000):
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX) as name,
            socket.socket() as probe,
        ):
            name.bind(f"\0torch-npu-tests-port-{port}")
            probe.bind(("127.0.0.1", port))
            name.detach()
            return port
    raise AssertionError("no free port")


class Program:
    """A command in a scratch folder. Leaving the block ends it and all that it started.

    A value of None in `env` unsets the variable.
    """

    def __init__(self, command, env=None, cwd=None):
        self._mark = uuid.uuid4().hex
        self._scratch = tempfile.TemporaryDirectory()
        self._logs = [Path(self._scratch.name, name) for name in ("stdout", "stderr")]
        merged = {**os.environ, "TEST_PROGRAM_MARK": self._mark, **(env or {})}
        with self._logs[0].open("w") as stdout, self._logs[1].open("w") as stderr:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                env={name: str(value) for name, value in merged.items() if value is not None},
                cwd=cwd or self._scratch.name,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait(10)
        self._scratch.cleanup()

    def processes(self):
        """All that descend from this program, also those whose parent has gone."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_PROGRAM_MARK") == self._mark:
                    found.append(process)
        return found

    def outcome(self):
        return Outcome(
            self.process.poll(), *(log.read_text(errors="replace") for log in self._logs)
        )

    def wait_for_output(self, text, count=1, timeout=120, stream="stdout"):
        def is_there():
            outcome = self.outcome()
            found = getattr(outcome, stream).count(text) >= count
            assert found or outcome.status is None, f"ended without {count} x {text!r}: {outcome}"
            return found

        eventually(is_there, lambda: f"{count} x {text!r}: {self.outcome()}", timeout)

    def wait(self, timeout=300):
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"still running after {timeout} s: {self.outcome()}") from None
        # A process that has ended, and that init has yet to collect, no longer has the mark.
        eventually(
            lambda: not self.processes(),
            lambda: f"the end of {self.processes()}, which outlived the program: {self.outcome()}",
            timeout=10,
        )
        return self.outcome()


def run(command, env=None, cwd=None, timeout=300, check=True):
    with Program(command, env, cwd) as program:
        outcome = program.wait(timeout)
    assert not check or outcome.status == 0, str(outcome)
    return outcome


def run_python(code, env=None, check=True):
    return run([sys.executable, "-c", textwrap.dedent(code)], env, check=check)


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    return [*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments]
