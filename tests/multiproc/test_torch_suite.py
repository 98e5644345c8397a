"""PyTorch's own `distributed_test` suite, on hccl with npu tensors."""

import re
from pathlib import Path

import pytest

from multiproc.harness import preloading, run_ranks
from multiproc.torch_suite import outcomes, source

CASES = source.read()[1]
PAGE = Path(__file__).parents[2] / "docs/torch-suite.md"


class KnownFailure(Exception):
    """A test failed in the way that outcomes.py describes. Any other way is a real failure."""


@pytest.fixture(scope="module")
def loaded_suite():
    with preloading("multiproc.torch_suite.rank"):
        yield


def item(name):
    marks = [
        pytest.mark.skip(reason=reason)
        for reason, names in outcomes.NOT_RUN.items()
        if name in names
    ]
    symptom = None
    for reason, (text, names) in outcomes.FAILING.items():
        if name in names:
            marks.append(pytest.mark.xfail(reason=reason, raises=KnownFailure, strict=True))
            symptom = text
    return pytest.param(name, symptom, marks=marks, id=name)


@pytest.mark.parametrize(("name", "symptom"), [item(name) for name in CASES])
def test_upstream(name, symptom, tmp_path, loaded_suite):
    case = CASES[name]
    (tmp_path / "test_dir").mkdir()  # The suite expects it.

    def run(me):
        from multiproc.torch_suite import rank

        return rank.run(me, name, case, tmp_path)

    try:
        launched = any(run_ranks(run, case.size, env=case.env, init=False))
    except AssertionError as error:
        if symptom and symptom in str(error):
            raise KnownFailure from error
        raise
    if name in outcomes.IDLE:
        assert not launched, "The test uses hccl, so it can count as passed."
        pytest.skip(outcomes.IDLE_REASON)
    assert launched, "The test succeeded without any operation on hccl."


def test_page_lists_every_outcome():
    failed = {reason: names for reason, (_, names) in outcomes.FAILING.items()}
    skipped = {outcomes.IDLE_REASON: outcomes.IDLE, **outcomes.NOT_RUN}
    page = PAGE.read_text()
    rows = re.findall(r"^\| (.+) \| (`test_.+) \|$", page, re.MULTILINE)
    assert {reason: re.findall(r"\w+", names) for reason, names in rows} == failed | skipped

    listed = [name for names in (failed | skipped).values() for name in names]
    assert sorted(listed) == sorted(set(listed) & set(CASES))
    failures = sum(map(len, failed.values()))
    counts = len(CASES), len(CASES) - len(listed), failures, len(listed) - failures
    assert "| {} | {} | {} | {} |".format(*counts) in page
