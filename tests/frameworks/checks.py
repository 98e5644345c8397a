"""The checks that frameworks share. A test class inherits from a `Recipe` and some of these."""

import contextlib
import json
import math
import re
import sys
from pathlib import Path

import psutil
import pytest
from programs import eventually, run

from frameworks.recipe import Job

STEPS, SAVE_EVERY = 4, 2
_CULPRIT = 1


@pytest.mark.long
@pytest.mark.timeout(5400)  # The first test installs the framework.
class Check:
    @pytest.fixture(scope="class")
    @classmethod
    def whole(cls, tmp_path_factory):
        """A job that ran from start to end on npu, and its metrics."""
        job = Job(tmp_path_factory.mktemp(cls.__name__), STEPS, SAVE_EVERY)
        return job, cls().train(job)


def stall_torchdata_loader(rank):
    """torchdata gives its workers no name of their own. They are the rank's forks."""
    workers = [child for child in rank.children() if child.cmdline() == rank.cmdline()]
    for worker in workers:
        worker.suspend()
    return workers


class Trains(Check):
    def test_trains_and_saves(self, whole):
        job, metrics = whole
        assert list(metrics) == list(range(1, STEPS + 1))
        assert all(math.isfinite(value) for step in metrics.values() for value in step.values())
        assert metrics[STEPS]["loss"] < metrics[1]["loss"]
        assert self.checkpoint(job.output, SAVE_EVERY).exists()
        assert not [each["report"] for each in _incidents(job) if each["fatal"]]


class Resumes(Check):
    def test_resumes_with_the_same_losses(self, whole, tmp_path):
        first, metrics = whole
        resumed = self.train(Job(tmp_path, STEPS, SAVE_EVERY, resume_from=first.output))
        later = {step: values for step, values in metrics.items() if step > SAVE_EVERY}
        assert_same(resumed, later, self.resume_tolerance)


class FollowsCpu(Check):
    def test_follows_the_losses_of_the_cpu(self, whole, tmp_path):
        reference = self.train(Job(tmp_path, STEPS, SAVE_EVERY, device="cpu"))
        assert_same(whole[1], reference, self.cpu_tolerance)


class Drills(Check):
    """Faults are planted from outside, with signals, in a job that would go on for long."""

    loader_frame = r"dataloader\.py.* _try_get_data"  # In the stack that the verdict shows.

    def test_a_stalled_loader_and_then_a_killed_rank_are_named(self, tmp_path):
        job = Job(tmp_path, 10_000, 10_000, loader_workers=1)
        with self.start(job, TORCH_HCCL_STALL_WARN_SEC=5) as program:
            rank = self.running_rank(program)
            stopped = eventually(lambda: self.stall_loader(rank), "a loader to stall", 300)
            stall = _await_incident(
                job, program, lambda each: re.search(self.loader_frame, each["report"])
            )
            assert (stall["kind"], stall["culprit_ranks"]) == ("stalled", [_CULPRIT])

            for process in stopped:
                process.resume()
            _await_incident(
                job, program, lambda each: each["number"] == stall["number"] and each["resolved"]
            )
            rank.kill()
            death = _await_incident(job, program, lambda each: each["fatal"])
            assert (death["kind"], death["culprit_ranks"]) == ("dead", [_CULPRIT])
            outcome = program.wait()
        assert outcome.status != 0 and death["summary"] in outcome.stdout + outcome.stderr

    def stall_loader(self, rank):
        """Stops the DataLoader workers of a rank's process, and returns them."""
        stopped = []
        for child in rank.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess, OSError):
                if Path(f"/proc/{child.pid}/comm").read_text() == "pt_data_worker\n":
                    child.suspend()
                    stopped.append(child)
        return stopped

    def running_rank(self, program):
        """The process that is to be the culprit, once the job has made a step on `hccl`."""

        def has_stepped():
            outcome = program.outcome()
            assert outcome.status is None, str(outcome)
            return self.step_text in outcome.stdout + outcome.stderr

        eventually(has_stepped, lambda: f"a step: {program.outcome()}", 1500)
        status = run(
            [Path(sys.executable).with_name("torch-npu-watchdog"), "status", "--json"]
        ).stdout
        ours = {each.pid: each for each in program.processes()}
        rows = [row for job in json.loads(status)["jobs"] for row in job["ranks"]]
        ranks = {row["rank"]: ours[row["pid"]] for row in rows if row["pid"] in ours}
        assert sorted(ranks) == list(range(self.ranks)), f"{status}\n{program.outcome()}"
        return ranks[_CULPRIT]


class AllChecks(Drills, FollowsCpu, Resumes, Trains):
    """They run from right to left."""


def assert_same(metrics, expected, tolerance):
    assert list(metrics) == list(expected)
    for step, values in expected.items():
        assert metrics[step] == pytest.approx(values, rel=tolerance, abs=0), f"step {step}"


def _incidents(job):
    return [json.loads(path.read_text()) for path in sorted(job.incidents.glob("incident-*.json"))]


def _await_incident(job, program, is_wanted):
    return eventually(
        lambda: next(filter(is_wanted, _incidents(job)), None),
        lambda: (
            f"a verdict, among {[each['report'] for each in _incidents(job)]}: {program.outcome()}"
        ),
        timeout=180,
    )
