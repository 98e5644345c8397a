"""Keeps torch.compile out of the recorder, whose state it must neither trace nor guard on."""

import inspect
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any

from torch_npu_watchdog.recorder import torch_private


def skip(module: ModuleType) -> None:
    """Has Dynamo skip all of a module's code.

    Not with `torch.compiler.disable`, which imports Dynamo and costs time at each call.
    """
    for code in _code_in(module, module.__file__):
        torch_private.skip_in_dynamo(code)


def _code_in(holder: Any, file: str | None) -> Iterator[CodeType]:
    if isinstance(holder, CodeType) and holder.co_filename == file:
        yield holder
        members = list(holder.co_consts)
    elif inspect.isfunction(holder):
        members = [holder.__code__]
    elif getattr(inspect.getmodule(holder), "__file__", None) == file:
        members = list(vars(holder).values()) if isinstance(holder, type | ModuleType) else []
    else:
        members = []
    for member in members:
        if isinstance(member, type | CodeType) or inspect.isfunction(member):
            yield from _code_in(member, file)
