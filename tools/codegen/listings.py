"""The selftest's cases and the docs' list of operators."""

from collections import defaultdict

from codegen.operators import Row, Section, dtypes_of

_CASES = '''"""Generated from csrc/ops/cann/operators."""

import torch

from torch_npu.health.selftest._checks import *
from torch_npu.health.selftest._layer_samples import *
from torch_npu.health.selftest._samples import *

SAMPLES = by_family([{samples}
    (["copy"], COPIED_DTYPES, copies),
])
CHECKS = by_family([{checks}
])
'''
_DOCS = """# Native operators of the cann driver

<!-- `make format` writes this page from csrc/ops/cann/operators. -->

These {count} operators have a kernel on a card, and so do their in-place and `out=` forms.
[Operators on the cann driver](cann-operators.md) says which calls they take. **None has run on
hardware.**

The dtypes are those of the arithmetic, or else of the first tensor. A `-` leaves one out.

| Set | Dtypes |
|---|---|
| floats | float32, bfloat16, float16 |
| indices | int64, int32 |
| integers | indices, int16, int8, uint8 |
| numbers | floats, float64, integers |
| usual | numbers, bool |
"""


def cases(rows: list[Row]) -> str:
    """The text of the selftest's _cases.py."""

    def entry(row: Row, function: str) -> str:
        dtypes = ", ".join(f"torch.{each}" for each in dtypes_of(row.sample_dtypes or row.dtypes))
        return f"\n    ({row.families}, [{dtypes}], lambda r: {function}),"

    def called(samples: str) -> str:
        return f"{samples}(r)" if samples.isidentifier() else samples

    return _CASES.format(
        samples="".join(entry(row, called(row.samples)) for row in rows if row.samples),
        checks="".join(entry(row, called(row.check)) for row in rows if row.check),
    )


def docs(sections: list[Section]) -> str:
    """The text of docs/reference/cann-operator-list.md."""
    families = {name for section in sections for row in section.rows for name in row.families}
    lines = [_DOCS.format(count=len(families))]
    for section in sections:
        by_dtypes: dict[str, dict[str, None]] = defaultdict(dict)
        for row in section.rows:
            by_dtypes[row.dtypes] |= dict.fromkeys(f"`{name}`" for name in row.families)
        lines += [f"## {section.title}", "", "| Dtypes | Operators |", "|---|---|"]
        lines += [f"| {dtypes} | {', '.join(names)} |" for dtypes, names in by_dtypes.items()]
        lines.append("")
    return "\n".join(lines)
