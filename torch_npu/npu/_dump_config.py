"""The configuration file of the operator dump, whose format is CANN's."""

import json
from pathlib import Path
from typing import NoReturn

import msgspec

from torch_npu._errors import ErrCode, pta_error
from torch_npu._torch_private import _dispatch_get_all_op_names
from torch_npu._warnings import warn
from torch_npu_watchdog.files import read_bounded

_MAX_FILE_BYTES = 4 << 20
_CHOICES = {
    "dump_mode": ("output", "input", "all"),
    "dump_op_switch": ("on", "off"),
    "dump_data": ("tensor", "stats"),
    "dump_level": ("all", "op", "kernel"),
}


class _ListEntry(msgspec.Struct):
    layer: tuple[str, ...] = ()


class DumpConfig(msgspec.Struct):
    """The options that both drivers know."""

    dump_path: str = ""
    dump_mode: str = "output"
    dump_op_switch: str = "on"
    dump_data: str = "tensor"
    dump_level: str = "all"
    dump_list: tuple[_ListEntry, ...] = ()

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            given = getattr(self, name)
            if (choice := given.strip().lower()) not in choices:
                raise ValueError(f'"{name}" is {given!r}, but must be one of {", ".join(choices)}')
            setattr(self, name, choice)
        if not self.dump_path.strip() or "\0" in self.dump_path:
            raise ValueError('"dump_path" must name a folder')

    def named_operators(self) -> list[str]:
        """The names in `dump_list`, without their namespaces."""
        return [
            name.strip().rpartition("::")[2].removeprefix("aten.").removesuffix(".default")
            for entry in self.dump_list
            for name in entry.layer
        ]

    def operators(self) -> list[str]:
        """Those to dump, or none for all, which an entry without names asks for."""
        return self.named_operators() if all(each.layer for each in self.dump_list) else []


class _ConfigFile(msgspec.Struct):
    dump: DumpConfig


def read_config(path: Path) -> tuple[DumpConfig, list[str]]:
    """The options, and words for all that the file asks for and only CANN may have."""
    try:
        # Unlike msgspec, json takes a byte-order mark and UTF-16.
        document = json.loads(read_bounded(path, _MAX_FILE_BYTES))
        config = msgspec.convert(document, _ConfigFile).dump
    except OSError as error:
        _refuse(path, str(error.strerror), ErrCode.NOT_FOUND)
    except msgspec.ValidationError as error:
        _refuse(path, str(error))
    except (ValueError, RecursionError) as error:
        _refuse(path, f"it is not JSON ({error})")
    given = document["dump"]
    if "dump_op_switch" not in given:
        warn(
            f'{path}: a card dumps single operators only with "dump_op_switch": "on".', stacklevel=3
        )
    in_entries = {key for entry in given.get("dump_list", ()) for key in entry} - {"layer"}
    cann_only = [json.dumps(key) for key in sorted(in_entries)]
    cann_only += [f"an operator named {json.dumps(name)}" for name in _unknown_operators(config)]
    if config.dump_data == "stats":
        cann_only.append('"dump_data": "stats"')
    cann_only += [json.dumps(key) for key in given if key not in config.__struct_fields__]
    return config, cann_only


def _refuse(path: Path, problem: str, code: ErrCode = ErrCode.VALUE) -> NoReturn:
    raise RuntimeError(f"Cannot use the dump configuration {path}: {problem}." + pta_error(code))


def _unknown_operators(config: DumpConfig) -> list[str]:
    """The fused operators count too, since they run as ATen's kernels."""
    known = set()
    for each in _dispatch_get_all_op_names():
        namespace, _, name = each.lower().partition("::")
        if namespace != "npu":
            known |= {name, name.partition(".")[0]}
    return sorted({name for name in config.named_operators() if name.lower() not in known})
