"""PyTorch's own `distributed_test` suite, on hccl with npu tensors."""

import re

import pytest
from programs import CHECKOUT

from multiproc.harness import preloading, run_ranks
from multiproc.torch_suite import outcomes, source

pytestmark = pytest.mark.slow

CASES = source.read()[1]
PAGE = CHECKOUT / "docs/reference/torch-suite.md"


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
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [item(name) for name in CASES])
def test_upstream(name, tmp_path, loaded_suite):
    case = CASES[name]
    (tmp_path / "test_dir").mkdir()  # The suite expects it.

    def run(me):
        from multiproc.torch_suite import rank

        return rank.run(me, name, case, tmp_path)

    launched = any(run_ranks(run, case.size, env=case.env, init=False))
    if name in outcomes.IDLE:
        assert not launched, "The test uses hccl, so it can count as passed."
        pytest.skip(outcomes.IDLE_REASON)
    assert launched, "The test succeeded without any operation on hccl."


def test_page_lists_every_outcome():
    skipped = {outcomes.IDLE_REASON: outcomes.IDLE, **outcomes.NOT_RUN}
    page = PAGE.read_text()
    rows = re.findall(r"^\| (.+) \| (`test_.+) \|$", page, re.MULTILINE)
    assert {reason: re.findall(r"\w+", names) for reason, names in rows} == skipped

    listed = [name for names in skipped.values() for name in names]
    assert sorted(listed) == sorted(set(listed) & set(CASES))
    counts = len(CASES), len(CASES) - len(listed), 0, len(listed)
    assert "| {} | {} | {} | {} |".format(*counts) in page
