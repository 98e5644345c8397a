"""Parsers for option values."""

import argparse
import contextlib
from collections.abc import Callable

_DAY = 86400


def positive_int(text: str) -> int:
    """Parse a whole number from 1 up."""
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def seconds(least: float) -> Callable[[str], float]:
    """Make a parser for a time from ``least`` to a day."""

    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= float(text) <= _DAY:
                return float(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not from {least} to {_DAY} seconds")

    return parse
