"""How a framework is described to the checks that all frameworks share."""

import json
import os
import random
from dataclasses import dataclass, field
from pathlib import Path

from programs import Program, free_port

from frameworks import environments

_WITHOUT_NPU = Path(__file__).with_name("without_npu")


@dataclass
class Job:
    """One run of a recipe. Its command starts in `folder`."""

    folder: Path
    steps: int
    save_every: int
    device: str = "npu"  # Or "cpu", where torch_npu cannot be imported.
    # The `output` of an earlier job, to be read only. This job goes on from step `save_every`.
    resume_from: Path | None = None
    loader_workers: int = 0
    port: int = field(default_factory=free_port)

    @property
    def output(self):
        return self.folder / "output"

    @property
    def incidents(self):
        return self.folder / "incidents"

    def data(self, row=lambda question, answer: {"text": f"{question} {answer}"}):
        """Writes 2048 examples of unequal lengths as JSON lines, and returns the file."""
        numbers, lines = random.Random(0), []
        for _ in range(2048):
            terms = [numbers.randrange(100) for _ in range(numbers.randint(2, 4))]
            question = f"What is {' plus '.join(map(str, terms))}?"
            lines.append(json.dumps(row(question, f"The sum is {sum(terms)}.")) + "\n")
        path = self.folder / "data" / "train.jsonl"
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(lines))
        return path


def chat(question, answer):
    """A `row` for `Job.data`."""
    turns = {"user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


class Recipe:
    """One configuration of a framework."""

    framework: str  # Its folder in examples/frameworks, and the name of its environment.
    step_text: str  # What its output holds once a step has ended.
    ranks = 2
    needs_stand_in = False
    # Relative. A resumed job repeats the same arithmetic, and the CPU may sum in another order.
    resume_tolerance = 0.0
    cpu_tolerance = 1e-4

    def command(self, job):
        """The framework's own command line. It may write files into `job.folder`."""
        raise NotImplementedError

    def metrics(self, job, output):
        """{step: {"loss": ..., and others}}, from step 1, for the steps that this job has made."""
        raise NotImplementedError

    def checkpoint(self, output, step):
        """The folder or file that a job with this `output` folder has saved at a step."""
        raise NotImplementedError

    def variables(self, job):
        """Environment variables of its own. None unsets one."""
        return {}

    @property
    def examples(self):
        return environments.EXAMPLES / self.framework

    @property
    def environment(self):
        return environments.install(self.framework, self.needs_stand_in)

    def start(self, job, **variables):
        on_npu = job.device == "npu"
        common = {
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": None if on_npu else _WITHOUT_NPU,
            "TORCH_NPU_INCIDENT_DIR": job.incidents,
            "TORCH_NPU_SANITIZER": os.environ.get("TORCH_NPU_SANITIZER", "1"),
            **self.environment.variables(stand_in=self.needs_stand_in and on_npu),
        }
        return Program(self.command(job), common | self.variables(job) | variables, job.folder)

    def train(self, job):
        """Runs a job to its end, and returns its metrics. Its output is kept in its folder."""
        with self.start(job) as program:
            outcome = program.wait(1500)
        (job.folder / "log.txt").write_text(str(outcome))
        assert outcome.status == 0, str(outcome)
        return self.metrics(job, outcome.stdout + outcome.stderr)
