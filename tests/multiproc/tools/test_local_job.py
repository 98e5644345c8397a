"""How the ranks of a command and of `torch_npu.testing` end."""

import sys
import textwrap

import pytest
from programs import Program, run_python

from torch_npu.testing import run_ranks

COMMAND = """
    import ctypes, os
    from datetime import timedelta
    from torch_npu.cli._launch import run_ranks

    def work(member):
        {body}

    run_ranks(work, 2, timedelta(seconds=100), 0)
"""
TEST = """
    import os, signal
    from torch_npu.testing import run_ranks

    caller = os.getpid()

    def work(me):
        me.meet("running")
        if me.rank == 0:
            os.kill(caller, signal.SIGKILL)
        me.wait_for("never")

    run_ranks(work, 2, init=False)
"""


def test_a_killed_command_ends_ranks_that_hold_the_gil():
    code = COMMAND.format(body="print('running', flush=True); ctypes.PyDLL(None).pause()")
    with Program([sys.executable, "-c", textwrap.dedent(code)]) as program:
        program.wait_for_output("running", count=2)
        program.process.kill()
        assert program.wait().status == -9  # It fails if a rank is left.


def test_a_killed_test_ends_its_ranks():
    assert run_python(TEST, check=False).status == -9  # It fails if a rank is left.


def test_a_command_shows_where_its_rank_failed():
    outcome = run_python(COMMAND.format(body="return 1 / (1 - member.rank)"), check=False)
    _, error = outcome.stderr.split("CommandError: ")
    assert error.startswith("rank 1 ended with status 1\n----- rank 1\n")
    assert "in work" in error and "ZeroDivisionError" in error


def test_a_late_job_is_ended_and_its_ranks_are_named():
    with pytest.raises(AssertionError, match=r"ranks \[0, 1\] did not finish within 1 s"):
        run_ranks(lambda me: me.wait_for("never"), 2, init=False, deadline=1)
