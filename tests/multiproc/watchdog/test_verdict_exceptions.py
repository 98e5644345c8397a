"""A crashed rank's exception, as its peers' verdict quotes it."""

import atexit
import os
import sys

import pytest
import torch
import torch.distributed as dist

from multiproc.harness import run_ranks
from multiproc.verdicts import error_of, gist

LONG = "样本" * 5000


def load_sample():
    raise ValueError("坏的 sample 7: " + LONG + " \udc80 try another")


def deep_in_torch():
    model = torch.nn.Linear(2, 2)
    for _ in range(40):
        model = torch.nn.Sequential(model)
    model(torch.ones(3))


def caught(function):
    try:
        function()
    except Exception as error:
        return error


def retry():
    error = caught(load_sample)
    for attempt in range(30):
        try:
            raise OSError(f"attempt {attempt} {LONG}") from error
        except OSError as later:
            error = later
    raise RuntimeError("gave up " + LONG) from error


def run_tasks():
    inner = ExceptionGroup("loaders", [caught(load_sample)] * 20)  # noqa: F821
    raise ExceptionGroup("tasks", [caught(deep_in_torch), inner])  # noqa: F821


def parse_config():
    compile("x = (" + "1, " * 5000 + "]", "config.py", "exec")


SAMPLE = ["ValueError: 坏的 sample 7: 样本", "in load_sample\n"]
SHAPES = ["RuntimeError: mat1 and mat2", "in deep_in_torch\n"]
CRASHES = {
    load_sample: [*SAMPLE, "\\udc80 try another"],
    deep_in_torch: [*SHAPES, "linear.py"],
    retry: ["RuntimeError: gave up 样本", "in retry\n", "OSError: attempt 29", *SAMPLE],
    run_tasks: ["ExceptionGroup: tasks", "in run_tasks\n", *SHAPES, *SAMPLE],
    parse_config: ["SyntaxError: closing", "config.py", "in parse_config\n"],
}


@pytest.mark.parametrize("crash", CRASHES)
def test_a_long_exception_keeps_its_type_its_start_and_the_users_frame(env, crash):
    if crash is run_tasks and sys.version_info < (3, 11):
        pytest.skip("exception groups came with Python 3.11")

    def body(me):
        dist.barrier()
        me.meet("healthy")
        if me.rank == 0:
            return error_of(dist.barrier)
        # As the interpreter ends a script. The harness would catch the exception.
        sys.last_value = caught(crash)
        atexit._run_exitfuncs()
        os._exit(1)

    error = run_ranks(body, 2, env=env, killed=[1])[0]
    assert gist(error) == ("dead", [1])
    assert [each for each in CRASHES[crash] if each not in error] == [], error
    assert "?" not in error and len(error.encode()) < 6000
