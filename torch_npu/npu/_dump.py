"""The operator dump, which writes each kernel's inputs and outputs to files."""

import os
from pathlib import Path

from torch_npu import _C
from torch_npu._errors import ErrCode, pta_error
from torch_npu._warnings import warn
from torch_npu.npu._runtime import index_of, init

_is_open = False


def init_dump() -> None:
    """Opens an operator dump, which `set_dump` then configures."""
    global _is_open
    if _is_open:
        raise RuntimeError("A dump is open. Call finalize_dump() first." + pta_error(ErrCode.PARAM))
    init()
    _C.init_dump()
    _is_open = True


def set_dump(cfg_file: str | os.PathLike[str]) -> None:
    """From now on, operators are dumped as this JSON file says."""
    from torch_npu.npu._dump_config import read_config  # Keeps msgspec out of `import torch`.

    _check_open()
    path = Path(cfg_file).expanduser().absolute()
    config, cann_only = read_config(path)
    is_on = config.dump_op_switch == "on"
    if not is_on:
        warn(f'{path}: "dump_op_switch" is "off", so no operator is dumped.')
    _C.synchronize(index_of(None))
    _C.set_dump(
        os.fsencode(path),
        os.fsencode(Path(config.dump_path).expanduser().absolute()),
        is_on and config.dump_mode != "output",
        is_on and config.dump_mode != "input",
        config.operators(),
        cann_only,
    )


def finalize_dump() -> None:
    """Waits for the current device, and ends the operator dump."""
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
