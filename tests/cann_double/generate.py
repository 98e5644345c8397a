"""Writes the double's aclnn entry points, refusals and meanings from the tables of functions.

Usage: generate.py FOLDER LIBRARY...
"""

import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

from tools.codegen.vendor_functions import Parameter, VendorFunction, read_vendor_functions

HUAWEI_ONLY = Path(__file__).resolve().parents[1] / "vendor/functions"
KEYS = {"since", "dtypes", "longest_list", "limits", "rounding", "resizes", "meaning"}
TYPES = {
    "fp16": "kF16", "bf16": "kBF16", "fp32": "kF32", "fp64": "kF64", "int8": "kI8", "uint8": "kU8",
    "int16": "kI16", "uint16": "kU16", "int32": "kI32", "uint32": "kU32", "int64": "kI64",
    "uint64": "kU64", "bool": "kBool", "complex64": "kC64",
}  # fmt: skip
GROUPS = {"floats": "kFloats", "indexes": "kIndices", "numbers": "kNumbers", "usual": "kUsual"}


class Kind(NamedTuple):
    """A kind of parameter in C++: as it is passed, as limits see it, and as a meaning does."""

    passed: str
    checked: str
    evaluated: str


def integer(name: str) -> Kind:
    return Kind(name, name, f"{name}({{}}.integer)")


KINDS = {
    "Tensor": Kind("T", "View", "tensor_of({}.views[0])"),
    "Image": Kind("T", "View", "tensor_of({}.views[0])"),
    "Tensor[]": Kind("List", "Views", "tensors_of({}.views)"),
    "Scalar": Kind("S", "View", "scalar_of({}.views[0])"),
    "Scalar[]": Kind("Scalars", "Views", "scalars_of({}.views)"),
    "int64[]": Kind("Ints", "Integers", "{}.integers"),
    "bool[]": Kind("Bools", "Integers", "{}.integers"),
    "str": Kind("const char*", "std::string", "{}.text"),
    "double": Kind("double", "double", "{}.real"),
    "float": Kind("float", "double", "{}.real"),
    "dtype": integer("Type"),
    "int64": integer("i64"),
    "uint64": integer("u64"),
    "int32": integer("int32_t"),
    "int8": integer("int8_t"),
    "bool": integer("bool"),
}


def is_tensor(parameter: Parameter) -> bool:
    return parameter.kind in ("Tensor", "Image", "Tensor[]")


def passed_type(parameter: Parameter) -> str:
    name = KINDS[parameter.kind].passed
    if parameter.is_written:
        name = {"T": "Out", "List": "OutList"}[name]
    return f"Optional{name}" if parameter.is_optional and parameter.kind != "str" else name


def by_parameter(function: VendorFunction, key: str) -> dict[str, str]:
    """A mapping of the row, whose keys may each name several parameters."""
    facts = function.facts.get(key, {})
    return {name: words for names, words in facts.items() for name in names.split()}


def type_set(words: str) -> str:
    """The C++ for words such as `numbers -fp64 950:bf16 self`."""
    result = "Types{}"
    for word in words.split():
        chip, _, signed = word.rpartition(":")
        name = signed.removeprefix("-")
        each = f"types({TYPES[name]})" if name in TYPES else GROUPS.get(name, name)
        if each.isidentifier() and name not in GROUPS:
            each = f"dtype_of({name})"
        if chip:
            each = f"(is_{chip}() ? {each} : 0)"
        result = f"({result} | {each})" if name == signed else f"({result} & ~{each})"
    return result


def refusals(function: VendorFunction) -> list[str]:
    dtypes = by_parameter(function, "dtypes")
    tensors = [each.name for each in function.parameters if is_tensor(each)]
    if dtypes:
        dtypes |= {name: tensors[0] for name in tensors if name not in dtypes}
    lines = [f'expect_dtype("{name}", {name}, {type_set(it)});' for name, it in dtypes.items()]
    longest = function.facts.get("longest_list")
    if isinstance(longest, list):
        longest = f"in_place({tensors[0]}, {tensors[-1]}) ? {longest[0]} : {longest[1]}"
    for each in function.parameters:
        if each.kind == "Image":
            lines.append(f'expect_image("{each.name}", {each.name});')
        if each.kind == "Tensor[]" and longest:
            lines.append(f'expect_length("{each.name}", {each.name}, {longest});')
    for limit in function.facts.get("limits", []):
        lines.append(f'EXPECT(({limit}), "it needs %s", {json.dumps(limit)});')
    return lines


def checked_value(parameter: Parameter) -> str:
    if parameter.kind == "str":
        return f"text_argument({parameter.name}, {int(parameter.is_optional)})"
    return parameter.name


def meaning_argument(function: VendorFunction, parameter: Parameter) -> str:
    if words := by_parameter(function, "rounding").get(parameter.name):
        return f"rounded({parameter.name}, {type_set(words)})"
    is_integer = ".integer)" in KINDS[parameter.kind].evaluated
    return f"i64({parameter.name})" if is_integer else parameter.name


def entry_points(function: VendorFunction) -> str:
    name, parameters = function.name, function.parameters
    declared = ", ".join(f"{passed_type(each)} {each.name}" for each in parameters)
    checked = ", ".join(
        f"[[maybe_unused]] const {KINDS[each.kind].checked}& {each.name}" for each in parameters
    )
    check = f"check_{name}({', '.join(map(checked_value, parameters))})"
    lines = refusals(function)
    if "meaning" in function.facts:
        arguments = ", ".join(meaning_argument(function, each) for each in parameters)
        lines.append(f'return by_meaning("{name}", {{{arguments}}});')
        text, kernel = "", check
    else:
        text = f"Kernel by_hand_{name}({declared});\n"
        kernel = f"by_hand_{name}({', '.join(each.name for each in parameters)})"
        kernel = f"{check}, {kernel}" if lines else kernel
    if lines:
        text += f"static auto check_{name}({checked}) {{\n  " + "\n  ".join(lines) + "\n}\n"
    logged = ", ".join(f'{{"{each.name}", {each.name}}}' for each in parameters)
    return f"""{text}
API aclnn{name}GetWorkspaceSize({declared}, u64* bytes_, Handle* executor_) {{
  return plan(__func__, bytes_, executor_, {{{logged}}}, [&] {{ return {kernel}; }});
}}
API aclnn{name}(void* workspace, u64 bytes, Handle executor, Handle stream) {{
  return launch(__func__, workspace, bytes, executor, stream);
}}
"""


def meaning(function: VendorFunction) -> str:
    expression = function.facts["meaning"]
    mentioned = set(re.findall(r"(?<![\w.:])\w+", expression))
    types_mentioned = mentioned - {each.name for each in function.parameters}
    outputs, lines = [], []
    for i, each in enumerate(function.parameters):
        given = f"given_[{i}]"
        if each.is_written:
            is_resized = each.name in function.facts.get("resizes", [])
            outputs.append(f'{{"{each.name}", {given}.views, {str(is_resized).lower()}}}')
        if each.name in mentioned:
            value = KINDS[each.kind].evaluated.format(given)
            lines.append(f"[[maybe_unused]] auto {each.name} = {value};")
        if f"{each.name}_type" in types_mentioned:
            lines.append(f"Type {each.name}_type = {given}.views[0].type;")
    body = "\n    ".join([*lines, f"return {expression};"])
    return f"""
extern "C" void meaning_of_{function.name}(const Arguments& given_) {{
  evaluate({{{", ".join(outputs)}}}, [&]() -> Results {{
    {body}
  }});
}}
"""


def check_row(function: VendorFunction, libraries: list[str]) -> None:
    if function.library not in libraries:
        sys.exit(f"{function.name}: the double has no library {function.library}")
    if unknown := set(function.facts) - KEYS:
        sys.exit(f"{function.name}: a row has no key {unknown.pop()}")
    if "meaning" in function.facts and "dtypes" not in function.facts:
        sys.exit(f"{function.name}: a row with a meaning needs dtypes")
    named = {*by_parameter(function, "rounding"), *function.facts.get("resizes", [])}
    if unknown := named - {each.name for each in function.parameters}:
        sys.exit(f"{function.name}: there is no parameter {unknown.pop()}")
    if named and "meaning" not in function.facts:
        sys.exit(f"{function.name}: only a row with a meaning rounds or resizes")


def write_source(path: Path, header: str, namespace: str, parts: list[str]) -> None:
    text = f'#include "{header}"\n\nnamespace {namespace} {{\n{"".join(parts)}\n}}\n'
    # A file that keeps its time is not compiled again.
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def main(folder: Path, libraries: list[str]) -> None:
    functions = read_vendor_functions() + read_vendor_functions(HUAWEI_ONLY)
    sources: dict[str, list[str]] = {
        f"{age}{library}": [] for library in libraries for age in ("", "recent_")
    }
    for function in functions:
        check_row(function, libraries)
        age = "recent_" if "since" in function.facts else ""
        sources[age + function.library].append(entry_points(function))
    folder.mkdir(exist_ok=True)
    for name, parts in sources.items():
        write_source(folder / f"{name}.cpp", "aclnn/row.h", "fake", parts)
    meanings = [meaning(each) for each in functions if "meaning" in each.facts]
    write_source(folder / "meanings.cpp", "meanings/all.h", "fake::meanings", meanings)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
