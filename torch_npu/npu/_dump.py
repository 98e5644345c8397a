"""The operator dump, and its configuration file, whose format is CANN's."""

import json
import os
from pathlib import Path
from typing import Any, NoReturn

import torch

from torch_npu import _C
from torch_npu._errors import ErrCode, pta_error
from torch_npu._warnings import warn
from torch_npu.npu._runtime import index_of, init
from torch_npu_watchdog.files import read_bounded

_LARGEST_FILE = 4 << 20

_is_open = False


def init_dump() -> None:
    global _is_open
    if _is_open:
        raise RuntimeError("A dump is open. Call finalize_dump() first." + pta_error(ErrCode.PARAM))
    init()
    _C.init_dump()
    _is_open = True


def set_dump(cfg_file: str | os.PathLike[str]) -> None:
    """From now on, operators are dumped as this JSON file says."""
    _check_open()
    path = Path(cfg_file).expanduser().absolute()
    options = _read(path)
    mode = _take_choice(path, options, "dump_mode", ("output", "input", "all"))
    if "dump_op_switch" not in options:
        warn(f'{path}: a card dumps single operators only with "dump_op_switch": "on".')
    is_on = _take_choice(path, options, "dump_op_switch", ("on", "off")) == "on"
    if not is_on:
        warn(f'{path}: "dump_op_switch" is "off", so no operator is dumped.')
    folder = options.pop("dump_path", None)
    if not isinstance(folder, str) or not folder.strip() or "\0" in folder:
        _refuse(path, '"dump_path" must name a folder')
    operators, others = _read_list(path, options.pop("dump_list", []))
    if _take_choice(path, options, "dump_data", ("tensor", "stats")) == "stats":
        others.append('"dump_data": "stats"')
    _take_choice(path, options, "dump_level", ("all", "op", "kernel"))
    _C.synchronize(index_of(None))
    _C.set_dump(
        os.fsencode(path),
        os.fsencode(Path(folder).expanduser().absolute()),
        is_on and mode != "output",
        is_on and mode != "input",
        operators,
        others + [json.dumps(name) for name in options],
    )


def finalize_dump() -> None:
    global _is_open
    _check_open()
    try:
        _C.synchronize(index_of(None))
    finally:
        _C.finalize_dump()
        _is_open = False


def _check_open() -> None:
    if not _is_open:
        raise RuntimeError("No dump is open. Call init_dump() first." + pta_error(ErrCode.PARAM))


def _refuse(path: Path, problem: str, code: ErrCode = ErrCode.VALUE) -> NoReturn:
    raise RuntimeError(f"Cannot use the dump configuration {path}: {problem}." + pta_error(code))


def _read(path: Path) -> dict[str, Any]:
    try:
        # From bytes, it also takes a byte-order mark.
        document = json.loads(read_bounded(path, _LARGEST_FILE))
    except OSError as error:
        _refuse(path, str(error.strerror), ErrCode.NOT_FOUND)
    except (ValueError, RecursionError) as error:
        _refuse(path, f"it is not JSON ({error})")
    if not isinstance(document, dict) or not isinstance(document.get("dump"), dict):
        _refuse(path, 'it must hold an object named "dump"')
    return dict(document["dump"])


def _take_choice(path: Path, options: dict[str, Any], name: str, choices: tuple[str, ...]) -> str:
    """The first choice is the default."""
    value = options.pop(name, choices[0])
    choice = str(value).strip().lower()
    if choice not in choices:
        _refuse(path, f'"{name}" is {value!r}, but must be one of {", ".join(choices)}')
    return choice


def _read_list(path: Path, entries: object) -> tuple[list[str], list[str]]:
    """The operators to dump, or none for all, and what else the entries ask for."""
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        _refuse(path, '"dump_list" must be a list of objects, such as [{}]')
    layers = [each.get("layer", []) for each in entries]
    for names in layers:
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            _refuse(path, '"layer" must be a list of operator names, such as ["addmm"]')
    operators = [
        name.strip().rpartition("::")[2].removeprefix("aten.").removesuffix(".default")
        for names in layers
        for name in names
    ]
    others = {json.dumps(name) for each in entries for name in each if name != "layer"}
    others |= {f"an operator named {json.dumps(name)}" for name in _unknown(operators)}
    return operators if all(layers) else [], sorted(others)


def _unknown(operators: list[str]) -> list[str]:
    """CANN may know them. The fused operators count too, since they run as ATen's kernels."""
    known = set()
    for each in torch._C._dispatch_get_all_op_names():
        namespace, _, name = each.lower().partition("::")
        if namespace != "npu":
            known |= {name, name.partition(".")[0]}
    return [name for name in operators if name.lower() not in known]
