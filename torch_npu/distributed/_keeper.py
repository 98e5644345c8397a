"""Holds memory files for a node's workers, so that they outlive a worker and end with the job.

`torch_npu_run` runs a keeper on a thread. For torchrun, a worker starts this file as a process,
which does not import torch: ``_keeper.py LISTENER AGENT_PID``.
"""

import contextlib
import hashlib
import os
import socket
import subprocess
import sys
import threading
import time

import psutil

from torch_npu_watchdog import local_sockets, settings, threads

VARIABLE = "TORCH_NPU_KEEPER_SOCKET"
_ANSWER_SECONDS = 60


class Keeper:
    """Threads: `serve` starts one, which lasts as long as the process."""

    def __init__(self) -> None:
        self._files: dict[str, int] = {}
        self._lock = threading.Lock()
        self.users: set[int] = set()  # The pids that have asked for a file.

    def file(self, name: str) -> int:
        """The keeper's own descriptor of a file, which starts empty."""
        with self._lock:
            if name not in self._files:
                self._files[name] = os.memfd_create("torch_npu-checkpoint")
                os.fchmod(self._files[name], 0o600)
            return self._files[name]

    def serve(self, listener: socket.socket) -> None:
        """Hands the files out to this user's processes."""

        def run() -> None:
            while True:
                with contextlib.suppress(OSError, ValueError), listener.accept()[0] as connection:
                    self.users.add(local_sockets.own_peer(connection))
                    connection.settimeout(1)  # A worker may be stopped at any moment.
                    if name := connection.recv(256).decode():
                        socket.send_fds(connection, [b"!"], [self.file(name)])

        threads.start("npu-memory-keeper", run)


_of_this_process = Keeper()


def address() -> str:
    """This node's keeper. Empty if no worker will come after this one."""
    if given := settings.text(VARIABLE):
        return given
    if settings.text("TORCHELASTIC_MAX_RESTARTS") in ("", "0"):
        return ""
    agent = psutil.Process(os.getppid())
    # One process may launch several jobs in turn.
    run = hashlib.sha256(os.fsencode(settings.text("TORCHELASTIC_RUN_ID"))).hexdigest()[:16]
    name = f"torch_npu-keeper-{os.stat('/proc/self/ns/pid').st_ino}-{agent.pid}-{run}"
    with contextlib.suppress(OSError), local_sockets.listen(name) as listener:
        keeper = subprocess.Popen(
            [sys.executable, __file__, str(listener.fileno()), str(agent.pid)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # torchrun signals each worker's process group.
        )
        threads.start("npu-memory-keeper", keeper.wait)
    return name


def open_file(keeper: str, name: str) -> int:
    """A new descriptor of a file at the `keeper` that `address` has named."""
    if not keeper:
        return os.dup(_of_this_process.file(name))
    deadline = time.monotonic() + _ANSWER_SECONDS
    while time.monotonic() < deadline:
        with (
            contextlib.suppress(ConnectionError, BlockingIOError),
            local_sockets.connect(keeper, _ANSWER_SECONDS) as connection,
        ):
            connection.send(name.encode())
            for file in socket.recv_fds(connection, 1, 1)[1]:
                os.set_inheritable(file, False)
                return file
        time.sleep(0.05)
    raise TimeoutError(f"The keeper of this node's memory does not answer at @{keeper}.")


def _main(listener: str, agent_pid: str) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        agent = psutil.Process(int(agent_pid))
        Keeper().serve(socket.socket(fileno=int(listener)))
        while agent.is_running() and agent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)


if __name__ == "__main__":
    _main(*sys.argv[1:])
