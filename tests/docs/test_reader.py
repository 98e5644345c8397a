"""The reader notices a page that is wrong."""

import pytest

from docs.reader import Reader, Step, first_missing_line


@pytest.mark.parametrize(
    ("expected", "missing"),
    [
        ("rank 2 took 9.9 s\n...\nthe ... end", None),
        ("rank 3 took 1.5 s", "rank 3 took # s"),
        ("rank 2", "rank 2"),
        ("the very end\nrank 2 ...", "rank 2 ..."),
    ],
)
def test_output_must_have_the_pages_lines_in_order(expected, missing):
    assert first_missing_line(expected, "rank 2  took 1.5 s\nnoise\nthe very end") == missing


@pytest.mark.parametrize(
    "step", [Step("false\ntrue", ""), Step("true", "fails"), Step("echo one", "", "two")]
)
def test_a_step_that_goes_otherwise_fails(tmp_path, step):
    with Reader(tmp_path) as reader, pytest.raises(AssertionError, match="has_failed"):
        reader.follow({}, [step])
