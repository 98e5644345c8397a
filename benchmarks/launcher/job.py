"""Starts the launchers that stand in for nodes in the launcher's benchmarks, and their etcd."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from torch_npu.cli._launch import ONE_MACHINE_ENV

CHECKOUT = Path(__file__).resolve().parents[2]
OURS = [sys.executable, "-m", "torch_npu_launcher.run"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LAYOUT = ["--nnodes=2", "--nproc-per-node=2", "--local-addr=127.0.0.1"]


def free_port() -> int:
    """A loopback port that nobody uses at this moment."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Cluster(contextlib.ExitStack):
    """All nodes write to one log, in `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        folder.mkdir(parents=True)
        (folder / "log").touch()
        self.folder = folder
        self.nodes: list[subprocess.Popen[bytes]] = []
        self._id = uuid.uuid4().hex[:6]

    def start_etcd(self) -> list[str]:
        """Returns the options that lead a launcher to it."""
        program = shutil.which("etcd", path=CHECKOUT / "build/etcd") or shutil.which("etcd")
        if program is None:
            raise SystemExit("error: this needs etcd; run `make etcd`")
        client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        command = [program, f"--data-dir={self.folder}/etcd", f"--initial-cluster=default={peer}"]
        command += [f"--listen-client-urls={client}", f"--advertise-client-urls={client}"]
        command += [f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"]
        self._start(command, "etcd.log", {})
        options = ["--rdzv-backend=etcd-v3", f"--rdzv-endpoint={client}"]
        return [*options, f"--rdzv-id={self._id}", "--rdzv-conf=ttl=15"]

    def start_node(self, command: Sequence[str], **env: str) -> None:
        """Starts a launcher with a node id and an incident folder of its own."""
        env |= {
            "TORCH_NPU_NODE_ID": f"{self._id}-{len(self.nodes)}",
            "TORCH_NPU_INCIDENT_DIR": str(self.folder / f"incidents-{len(self.nodes)}"),
            "TORCH_NPU_DRIVER": "host",
            **ONE_MACHINE_ENV,
        }
        self.nodes.append(self._start(command, "log", env))

    def log(self) -> str:
        """All that the nodes have printed."""
        return (self.folder / "log").read_text(errors="replace")

    def wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        """Ends the benchmark, with the log, if the nodes end or the time passes first."""
        deadline = time.monotonic() + seconds
        while not condition():
            has_ended = all(node.poll() is not None for node in self.nodes)
            if (has_ended or time.monotonic() > deadline) and not condition():
                raise SystemExit(f"{self.log()[-6000:]}\nerror: the job did not get on")
            time.sleep(0.05)

    def _start(
        self, command: Sequence[str], log: str, env: dict[str, str]
    ) -> subprocess.Popen[bytes]:
        with (self.folder / log).open("ab") as file:
            process = subprocess.Popen(command, env=os.environ | env, stdout=file, stderr=file)
        self.callback(_kill, process)
        return process


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        for each in (root := psutil.Process(process.pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait(30)
