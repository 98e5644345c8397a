"""The C++ that the tables stand for: declarations of the vendor's functions, and the rows."""

import re
from collections.abc import Iterable

from codegen.operators import DTYPES, Row, dtypes_of
from codegen.vendor_functions import Parameter, VendorFunction

_PARAMETERS = {
    "Tensor": "In",
    "Tensor!": "Out",
    "Image": "Image",
    "Image!": "OutImage",
    "Tensor[]": "List",
    "Tensor[]!": "OutList",
    "Scalar": "Number",
    "Scalar[]": "Numbers",
    "int64[]": "Ints",
    "bool[]": "Bools",
    "dtype": "Dtype",
    "str": "const char*",
    **{name: name for name in ("bool", "float", "double")},
    **{name: f"{name}_t" for name in ("int64", "uint64", "int32", "int8")},
}
# How a kernel reads an argument, by its type in the schema.
_READERS = {
    "Tensor": 'call.tensor("{}")',
    "Tensor?": 'call.tensor("{}")',
    "Tensor[]": 'call["{}"].toTensorVector()',
    "Scalar": 'call["{}"].toScalar()',
    "Scalar?": 'call.number("{}")',
    "Scalar[]": 'call["{}"].to<std::vector<at::Scalar>>()',
    "int": 'call.integer("{}")',
    "int?": 'call["{}"].toOptional<int64_t>()',
    "int[]": 'call["{}"].toDimVector()',
    "float": 'call.real("{}")',
    "float?": 'call["{}"].toOptional<double>()',
    "bool": 'call.flag("{}")',
    "str": 'call["{}"].toStringView()',
    "str?": 'call["{}"].toOptional<std::string_view>()',
    "ScalarType?": 'call["{}"].toOptional<Dtype>()',
}
# As in pointwise.cpp.
_NUMBERS_THAT_ARE_OPERANDS = {"self", "other", "exponent", "min", "max"}
# Not a member, a function or the inside of a string.
_NAME = re.compile(r'(?<![\w.:>"])[a-z_]\w*\b(?![("]|::)')


def declarations(functions: Iterable[VendorFunction]) -> str:
    """The text of vendor.h."""
    lines = ["#pragma once", '#include "ops/cann/launch.h"', "namespace npu::ops::aclnn {"]
    for function in functions:
        types, name = ", ".join(map(_parameter_type, function.parameters)), function.name
        symbols = f'"aclnn{name}GetWorkspaceSize", "aclnn{name}"'
        lines.append(f"inline constinit const Operator<{types}> {name}({symbols});")
    return "\n".join([*lines, "}", ""])


def table(rows: list[Row]) -> str:
    """The text of table.cpp."""
    by_hand = sorted({row.kernel for row in rows if row.kernel})
    named = sorted({each for row in rows for each in row.when if each.isidentifier()})
    body = "\n".join(map(_row, rows))
    headers = {f"{name}_meta_dispatch" for name in re.findall(r"at::meta::(\w+)\(", body)}
    return "\n".join(
        [
            *(f"#include <ATen/ops/{name}.h>" for name in sorted(headers)),
            '#include "ops/cann/kernels/rows.h"',
            "namespace npu::ops::aclnn {",
            *(f"Kernel {name};" for name in by_hand),
            *(f"Condition {name};" for name in named),
            f"static constexpr Native kTable[] = {{\n{body}\n}};",
            "std::span<const Native> table() { return kTable; }",
            "}",
            "",
        ]
    )


def _parameter_type(parameter: Parameter) -> str:
    if parameter.kind == "int64[]" and parameter.is_optional:
        return "OptionalInts"
    return _PARAMETERS[parameter.kind + "!" * parameter.is_written]


def _row(row: Row) -> str:
    fields = [f'.names = "{row.operators}"', f".types = {_types(row.dtypes)}"]
    if row.elementwise:
        promotion = row.promotion.title().replace("_", "")
        fields += [f".promotion = Promotion::k{promotion}", f".formula = {_formula(row)}"]
    else:
        kernel = row.kernel or (_foreach_kernel(row) if row.foreach else _call_kernel(row))
        fields.append(f".kernel = {kernel}")
    if when := ["can_take_lists"] * bool(row.foreach) + row.when:
        test = " && ".join(f"{each}(call)" if each.isidentifier() else f"({each})" for each in when)
        fields.append(f".condition = [](const Call& call) {{{_read(row, test)}\n  return {test};}}")
    return "{" + ",\n ".join(fields) + "},"


def _types(words: str) -> str:
    if words.startswith("any"):
        return "kEvery" + " & ~types(at::kComplexDouble)" * words.endswith("-complex128")
    return f"types({', '.join(f'at::k{DTYPES[name]}' for name in dtypes_of(words))})"


def _arguments(row: Row) -> dict[str, str]:
    """Their types by their names, but for those of `out=`."""
    found: dict[str, str] = {}
    for schema in row.schemas:
        for each in schema.arguments.flat_non_out:
            kind = re.sub(r"\[\d]", "[]", str(each.type)).replace("SymInt", "int")
            found.setdefault(each.name, kind)
    return found


def _read(row: Row, code: str) -> str:
    """Declares the operator's arguments that the code names."""
    named = set(_NAME.findall(code))
    return "".join(
        f"\n  const auto {name} = {_READERS[kind].format(name)};"
        for name, kind in _arguments(row).items()
        if name in named
    )


def _formula(row: Row) -> str:
    assert row.elementwise
    operands = [
        name
        for name, kind in _arguments(row).items()
        if kind == "Tensor" or (kind == "Scalar" and name in _NUMBERS_THAT_ARE_OPERANDS)
    ]
    # In place of the name, since an operand is converted when it is asked for.
    places = {"out": "x.out"} | {name: f"x[{i}]" for i, name in enumerate(operands)}
    code = _NAME.sub(lambda name: places.get(name[0], name[0]), row.elementwise)
    read = _read(row, code)
    return (
        f"[](const Operands& x) {{{' const Call& call = x.call;' * bool(read)}{read}\n  {code};}}"
    )


def _call_kernel(row: Row) -> str:
    outputs, lines = row.outputs, []
    if isinstance(outputs, list):
        # ATen's meta function also checks the arguments.
        lines.append(
            f"const auto meta = at::meta::{row.families[0]}({', '.join(_arguments(row))});"
        )
        parts = [f"std::get<{i}>(meta)" for i in range(len(outputs))] if outputs[1:] else ["meta"]
        pairs = zip(outputs, parts, strict=True)
        outputs = {name: f"fresh_as({part}, call.first())" for name, part in pairs}
    lines += [f"const Tensor {name} = {rule};" for name, rule in outputs.items()]
    code = "\n  ".join([*lines, f"{row.call};", f"return {{{', '.join(outputs)}}};"])
    return f"[](const Call& call) -> Results {{{_read(row, code)}\n  {code}}}"


def _foreach_kernel(row: Row) -> str:
    assert row.foreach
    lists = [name for name, kind in _arguments(row).items() if kind == "Tensor[]"]
    places = {"out": "piece.out"} | {name: f"piece.lists[{i}]" for i, name in enumerate(lists)}
    code = _NAME.sub(lambda name: places.get(name[0], name[0]), row.foreach)
    lengths = ", ".join(map(str, row.lengths))
    return (
        f"[](const Call& call) -> Results {{{_read(row, code)}\n"
        f"  return in_pieces(call, {lengths}, [&](const Piece& piece) {{ {code}; }});}}"
    )
