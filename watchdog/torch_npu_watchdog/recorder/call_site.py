"""Finds the user's line behind a call. It runs for each, so a file is classified only once."""

import os
import sys
from enum import Enum, auto
from types import CodeType, FrameType

import torch

_MOST_CODE_OBJECTS = 20_000
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class Origin(Enum):
    USER = auto()
    # The standard library, this package, what PyTorch decorates with, or code that it generated.
    WRAPPER = auto()
    FRAMEWORK = auto()
    C10D = auto()  # PyTorch's Python API, which hands out the work object or waits for it.
    CHECKPOINT = auto()


_USER, _WRAPPER, _C10D, _CHECKPOINT = Origin.USER, Origin.WRAPPER, Origin.C10D, Origin.CHECKPOINT
# By id, because a code object's own hash covers all its content. Held, so that no id comes again.
_origins: dict[int, tuple[Origin, CodeType]] = {}

# File, line and function; whether the call came from c10d's API; whether from a checkpoint's code.
CallSite = tuple[str, int, str, bool, bool]


def find(depth: int) -> CallSite:
    """The user's innermost frame, beyond `depth` frames from here.

    On autograd's thread no frame may be the user's. Then the framework's outermost says most.
    """
    frame: FrameType | None = sys._getframe(depth).f_back
    chosen, is_from_api, is_checkpoint = None, False, False
    while frame is not None:
        known = _origins.get(id(frame.f_code))
        origin = known[0] if known else _classify(frame)
        if origin is not _WRAPPER:
            if chosen is None:
                is_from_api = origin is _C10D
            chosen = frame
            if origin is _USER:
                break
            is_checkpoint |= origin is _CHECKPOINT
        frame = frame.f_back
    if chosen is None:
        return "", 0, "", False, False
    code = chosen.f_code
    return code.co_filename, chosen.f_lineno, code.co_name, is_from_api, is_checkpoint


def _classify(frame: FrameType) -> Origin:
    """By where a file lies or what it was imported as, since the user's may have any name."""
    file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__", ""))
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    if module.startswith(("torch.distributed.checkpoint", "torch_npu.distributed.checkpoint")):
        origin = Origin.CHECKPOINT
    elif module == "torch.distributed.distributed_c10d":
        origin = Origin.C10D
    elif file.startswith(_TORCH) or module.startswith("torch_npu."):
        origin = Origin.FRAMEWORK
    elif (
        is_standard
        or file.startswith(("<frozen ", "<eval_with_key>", "fx_generated_"))
        or module.startswith(("torch.", "torch_npu_watchdog.", "optree.", "typing_extensions"))
    ):
        origin = Origin.WRAPPER
    else:
        origin = Origin.USER
    if len(_origins) >= _MOST_CODE_OBJECTS:
        _origins.clear()
    _origins[id(frame.f_code)] = origin, frame.f_code
    return origin
