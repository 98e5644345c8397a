"""Reads the table of the native operators. The README.md beside that table explains a row."""

import functools
import importlib.resources
import re
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from torchgen.model import FunctionSchema

FOLDER = Path(__file__).resolve().parents[2] / "csrc/ops/cann/operators"

# By their names in Python, with those in C++.
DTYPES = {
    "float32": "Float",
    "bfloat16": "BFloat16",
    "float16": "Half",
    "float64": "Double",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
}
_FLOATS, _INDICES = {"float32", "bfloat16", "float16"}, {"int64", "int32"}
_INTEGERS = _INDICES | {"int16", "int8", "uint8"}
DTYPE_SETS = {
    "floats": _FLOATS,
    "indices": _INDICES,
    "integers": _INTEGERS,
    "numbers": _FLOATS | _INTEGERS | {"float64"},
    "usual": _FLOATS | _INTEGERS | {"float64", "bool"},
}
_TEMPLATES = "elementwise", "call", "foreach", "kernel"


def dtypes_of(words: str) -> list[str]:
    """`numbers -int16` is that set without int16. `any` has these, and others besides."""
    chosen: set[str] = set()
    for word in words.replace("any", "usual").split():
        name = word.removeprefix("-")
        if name not in DTYPE_SETS and name not in DTYPES and name != "complex128":
            raise ValueError(f"{name!r} is neither a dtype nor a set of them")
        members = DTYPE_SETS.get(name, {name})
        chosen = chosen | members if name == word else chosen - members
    return [name for name in DTYPES if name in chosen]


@dataclass
class Row:
    """One way in which some operators run on a card."""

    operators: str
    dtypes: str
    elementwise: str | None = None
    promotion: str = "common"
    call: str | None = None
    outputs: dict[str, str] | list[str] = field(default_factory=list)
    foreach: str | None = None
    lengths: list[int] = field(default_factory=list)
    kernel: str | None = None
    when: list[str] = field(default_factory=list)
    samples: str | None = None
    sample_dtypes: str | None = None
    check: str | None = None

    def __post_init__(self) -> None:
        if sum(getattr(self, each) is not None for each in _TEMPLATES) != 1:
            raise ValueError(f"{self.operators} needs exactly one of {', '.join(_TEMPLATES)}")
        if (self.samples is None) == (self.check is None):
            raise ValueError(f"{self.operators} needs either samples or a check")

    @property
    def overloads(self) -> list[str]:
        return self.operators.split()

    @property
    def families(self) -> list[str]:
        """The operators' names without namespace, overload and trailing underscore."""
        names = (each.removeprefix("npu::").partition(".")[0] for each in self.overloads)
        return list(dict.fromkeys(name.removesuffix("_") for name in names))

    @property
    def schemas(self) -> list[FunctionSchema]:
        """Of ATen's operators. Ours are defined in Python, so their kernels are written by hand."""
        names = [each for each in self.overloads if not each.startswith("npu::")]
        return [FunctionSchema.parse(name + _signatures()[name]) for name in names]


@dataclass
class Section:
    """One file of the table."""

    title: str
    rows: list[Row]


def read_operators(folder: Path = FOLDER) -> list[Section]:
    """Of several rows for one operator, the first that takes a call runs it."""
    files = (yaml.safe_load(path.read_text()) for path in sorted(folder.glob("*.yaml")))
    return [Section(each["title"], [Row(**row) for row in each["rows"]]) for each in files]


@functools.cache
def _signatures() -> dict[str, str]:
    # Parsing the whole file would take seconds.
    path = importlib.resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    return dict(re.findall(r"^- func: ([\w.]+)(\(.*)$", path.read_text(), re.MULTILINE))
