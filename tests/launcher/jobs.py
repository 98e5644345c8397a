"""Starts launchers that stand in for nodes, and reads what their workers note down."""

import contextlib
import json
import sys
import uuid
from pathlib import Path

from programs import Program, eventually, free_port

TORCH_NPU_RUN = Path(sys.executable).with_name("torch_npu_run")
IDLE = Path(__file__).with_name("idle_worker.py")
HCCL = Path(__file__).with_name("hccl_worker.py")


class Job(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.nodes = []
        self.id = uuid.uuid4().hex[:8]  # Tests that run at once must not share a node.
        self.port = free_port()

    def name(self, letter):
        return f"{letter}-{self.id}"

    def rendezvous(self, backend, index=0, etcd=None):
        if backend == "static":
            return [f"--master-port={self.port}", f"--node-rank={index}"]
        options = [f"--rdzv-backend={backend}", f"--rdzv-id={self.id}"]
        if backend == "c10d":
            settings = f"is_host={index == 0},keep_alive_interval=2,last_call_timeout=1"
            return [*options, f"--rdzv-endpoint=127.0.0.1:{self.port}", f"--rdzv-conf={settings}"]
        options += ["--local-addr=127.0.0.1", "--rdzv-conf=ttl=10,last_call_timeout=1"]
        return [*options, f"--rdzv-endpoint={etcd.endpoint}"]

    def start(self, letter, *arguments, before=(), launcher=(TORCH_NPU_RUN,), **env):
        env = {
            "JOB_FOLDER": self.folder,
            "TORCH_NPU_NODE_ID": self.name(letter),
            "TORCH_NPU_INCIDENT_DIR": self.folder / f"incidents-{letter}",
            "TORCH_NPU_PREFLIGHT_SEC": 0,
            "TORCH_NPU_JOB_SECRET": None,
            **env,
        }
        self.nodes.append(self.enter_context(Program([*before, *launcher, *arguments], env)))
        return self.nodes[-1]

    def touch(self, name):
        (self.folder / name).touch()

    def notes(self, event, generation=None):
        path = self.folder / "notes"
        notes = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
        return [
            note
            for note in notes
            if note["event"] == event and generation in (None, generation_of([note]))
        ]

    def until(self, condition, timeout=240):
        def probe():
            is_alive = any(node.process.poll() is None for node in self.nodes)
            result = condition()
            assert result or is_alive, self
            return result

        return eventually(probe, lambda: f"a condition in this job:\n{self}", timeout)

    def working(self, size, after=-1):
        """The notes of the first generation after that one to have `size` workers, by rank."""

        def find():
            later = sorted({generation_of([note]) for note in self.notes("working")})
            groups = [self.notes("working", each) for each in later if each > after]
            whole = [g for g in groups if len(g) == size == int(g[0]["env"]["WORLD_SIZE"])]
            return whole and sorted(whole[0], key=lambda note: int(note["env"]["RANK"]))

        return self.until(find)

    def until_said(self, node, text):
        self.until(lambda: text in node.outcome().stderr)

    def __repr__(self):
        return "\n\n".join(str(node.outcome()) for node in self.nodes)


def assert_exits(status, *nodes):
    for node in nodes:
        assert (outcome := node.wait()).status == status, outcome


def values(notes, variable):
    return [note["env"][variable] for note in notes]


def generation_of(notes):
    (generation,) = set(values(notes, "TORCH_NPU_GENERATION"))
    return int(generation)


def letters(notes):
    return "".join(sorted(name[0] for name in values(notes, "TORCH_NPU_NODE_ID")))


def pid_on(notes, letter):
    return next(note["pid"] for note in notes if letters([note]) == letter)
