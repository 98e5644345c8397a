"""Parsers for option values."""

import argparse
import re
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from torch_npu_watchdog.cli.options import positive_int as positive_int
from torch_npu_watchdog.cli.options import seconds as seconds

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_DECIMAL_UNITS = {"K": 10**3, "M": 10**6, "G": 10**9}
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([KMG])(I?B)?|B)?")


def byte_size(text: str) -> int:
    """Parse ``64``, ``64 KiB`` or ``1m``. As in the settings, KB is 1000, K and KiB 1024."""
    match = _SIZE.fullmatch(text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size: give a number and an optional unit, as in 64, 64KiB or 1m"
        )
    units = _DECIMAL_UNITS if match[3] == "B" else _UNITS
    size = Fraction(match[1]) * units[match[2] or ""]
    if size < 1 or size.denominator != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number of bytes")
    return int(size)


def format_size(size: int) -> str:
    """Write ``size`` in the largest unit that divides it."""
    prefix = next(prefix for prefix in reversed(_UNITS) if size % _UNITS[prefix] == 0)
    return f"{size // _UNITS[prefix]} {prefix}iB" if prefix else f"{size} B"


def output_file(text: str) -> Path:
    """Refuse a path that cannot be written before the work is done, not after."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} does not name a file in an existing folder")
    return path


def one_of(names: Collection[str]) -> Callable[[str], str]:
    """Make a parser for ``names`` that ignores case, and takes ``-`` and ``_`` as the same."""
    spellings = {name.replace("-", "_"): name for name in names}

    def parse(text: str) -> str:
        name = spellings.get(text.strip().lower().replace("-", "_"))
        if name is None:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(names)}")
        return name

    return parse


class ListOf(argparse.Action):
    """An option with distinct values, given as several arguments or separated by commas."""

    def __init__(self, *, item: Callable[[str], object], **kwargs: Any) -> None:
        super().__init__(nargs="+", **kwargs)
        self._item = item

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str | Sequence[str] | None,
        option_string: str | None = None,
    ) -> None:
        texts = re.split(r"\s*,[\s,]*", ",".join(values or ()).strip(", "))
        try:
            setattr(namespace, self.dest, list(dict.fromkeys(map(self._item, texts))))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
