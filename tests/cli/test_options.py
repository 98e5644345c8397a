"""The parsers of option values."""

import argparse

import pytest

from torch_npu.cli._options import byte_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("64", 64),
        ("64B", 64),
        ("2k", 2048),
        ("2 KiB", 2048),
        ("2KB", 2000),
        ("1.5 mb", 1_500_000),
        ("1G", 2**30),
        ("1GB", 10**9),
    ],
)
def test_a_size_has_the_units_of_the_settings(text, size):
    assert byte_size(text) == size


@pytest.mark.parametrize("text", ["", "0", "-1K", "0.5", "1,5GB", "lots"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        byte_size(text)
