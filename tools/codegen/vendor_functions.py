"""Reads the table of the vendor's functions. The README.md beside that table explains a row."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

FOLDER = Path(__file__).resolve().parents[2] / "csrc/ops/cann/vendor_functions"


@dataclass(frozen=True)
class Parameter:
    """One of a function's first phase, as in `Tensor!? mean`."""

    kind: str
    name: str
    is_written: bool
    is_optional: bool

    @staticmethod
    def parse(text: str) -> "Parameter":
        kind, name = text.split()
        return Parameter(kind.rstrip("!?"), name, "!" in kind, "?" in kind)


@dataclass(frozen=True)
class VendorFunction:
    """`aclnn<name>` of `libopapi_<library>.so`. `facts` has the row's other keys."""

    name: str
    library: str
    parameters: tuple[Parameter, ...]
    facts: dict[str, Any]


def read_vendor_functions(folder: Path = FOLDER) -> list[VendorFunction]:
    """The rows of all files, each of which is named for a library."""
    functions = []
    for path in sorted(folder.glob("*.yaml")):
        for name, row in yaml.safe_load(path.read_text()).items():
            parameters = tuple(map(Parameter.parse, row.pop("parameters").split(",")))
            functions.append(VendorFunction(name, path.stem, parameters, row))
    return functions
