"""Keeps the variables that `npu` and `hccl` read in step with those for CUDA and NCCL.

The drivers, and CANN itself, read the environment at moments that Python does not see. So it is
translated whenever it changes.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch_npu import npu
from torch_npu._errors import ErrCode, pta_error
from torch_npu._warnings import warn

_CUDA, _ASCEND = "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"
_ORDER = "TORCH_NPU_DEVICE_ORDER"  # CANN's list must ascend.
# Each stands in for the first of our names, unless one of those is set.
_COUNTERPARTS = {
    "CUDA_LAUNCH_BLOCKING": ("ASCEND_LAUNCH_BLOCKING",),
    "NCCL_SOCKET_IFNAME": ("HCCL_SOCKET_IFNAME",),
    "TORCH_NCCL_NAN_CHECK": ("TORCH_HCCL_NAN_CHECK",),
    "TORCH_NCCL_BLOCKING_WAIT": ("TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT"),
    "NCCL_BLOCKING_WAIT": ("TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT"),
}
# What was translated, as {name: [value before, value after]}. A child that is given other devices
# must not take its parent's translation for a user's choice.
_RECORD_VARIABLE = "TORCH_NPU_TRANSLATED"
_WATCHED = {_CUDA, _ASCEND, _ORDER, *_COUNTERPARTS}.union(*_COUNTERPARTS.values())


def install() -> None:
    """Translates the variables now, and again at each change of `os.environ`."""
    before = _devices(os.environ)
    _translate(os.environ, devices=True)
    if npu.is_initialized() and _devices(os.environ) != before:
        for name, value in before.items():
            _store(name, value)
        raise RuntimeError(
            f"{_CUDA} cannot take effect, because a device has been used already. Import "
            "transfer_to_npu first." + pta_error(ErrCode.UNAVAIL)
        )
    environment: Any = type(os.environ)
    for name in "__setitem__", "__delitem__":
        setattr(environment, name, _with_translation(getattr(environment, name)))


def _devices(environment: Mapping[str, str]) -> dict[str, str | None]:
    return {name: environment.get(name) for name in (_ASCEND, _ORDER)}


def _with_translation(change: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(change)
    def changing(self: object, name: Any, *value: Any) -> None:
        change(self, name, *value)
        if os.fsdecode(name) in _WATCHED:
            # As with CUDA, a later choice of devices is for the children alone.
            _translate(os.environ, devices=not npu.is_initialized())

    return changing


_set, _delete = type(os.environ).__setitem__, type(os.environ).__delitem__


def _store(name: str, value: str | None) -> None:
    if value is not None:
        _set(os.environ, name, value)
    elif name in os.environ:
        _delete(os.environ, name)


def _translate(environment: Mapping[str, str], devices: bool) -> None:
    record = json.loads(environment.get(_RECORD_VARIABLE) or "{}")
    given = {name: environment.get(name) for name in _WATCHED}
    given |= {name: old for name, (old, new) in record.items() if given.get(name) == new}
    wanted = dict(given)
    for theirs, ours in _COUNTERPARTS.items():
        if _is_set(given[theirs]) and not any(_is_set(wanted[name]) for name in ours):
            wanted[ours[0]] = given[theirs]
    if not devices:
        wanted |= _devices(environment)
    elif (chosen := given[_CUDA]) is not None:
        ids = _visible_devices(chosen, given[_ASCEND])
        wanted[_ASCEND] = ",".join(map(str, sorted(ids)))
        wanted[_ORDER] = None if ids == sorted(ids) else ",".join(map(str, ids))
    for name, value in wanted.items():
        _store(name, value)
    record = {name: [given[name], new] for name, new in wanted.items() if new != given[name]}
    _store(_RECORD_VARIABLE, json.dumps(record, sort_keys=True) if record else None)


def _is_set(value: str | None) -> bool:
    return bool(value and value.strip())


def _visible_devices(chosen: str, ascend: str | None) -> list[int]:
    ids = _cuda_ids(chosen)
    if ascend is not None:
        allowed = set(_leading_ids(ascend)[0])
        if allowed < set(ids):
            ids = [each for each in ids if each in allowed]
        elif not allowed.issuperset(ids):
            raise ValueError(
                f"{_CUDA}={chosen!r} and {_ASCEND}={ascend!r} name different cards. Both take "
                "physical ids. Unset one, or make it a part of the other."
                + pta_error(ErrCode.VALUE)
            )
    return ids


def _cuda_ids(chosen: str) -> list[int]:
    ids, end = _leading_ids(chosen)
    if end.upper().startswith(("GPU-", "MIG-")):
        raise ValueError(
            f"{_CUDA}={chosen!r} has a GPU's UUID, which names no NPU. List ids, such as 0,1."
            + pta_error(ErrCode.VALUE)
        )
    if end and not re.fullmatch("-[0-9]+", end):
        warn(f"{_CUDA}={chosen!r} ends at {end!r}, which is not a device id.", stacklevel=1)
    if len(set(ids)) < len(ids):
        warn(f"{_CUDA}={chosen!r} hides every device, because it names one twice.", stacklevel=1)
        return []
    return ids


def _leading_ids(listed: str) -> tuple[list[int], str]:
    """The ids, and the entry that ends them."""
    ids: list[int] = []
    for entry in map(str.strip, listed.split(",")):
        if not entry.isdecimal():
            return ids, entry
        ids.append(int(entry))
    return ids, ""
