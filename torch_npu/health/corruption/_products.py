"""Checks the matrix products of every rank's forward passes for a while, once any rank asks.

Threads: in a distributed job, one reads a key in the store every second, so that a slow or
lost store never holds up training. It ends with the default group.
"""

import atexit
import contextlib
import math
import threading
import time
import uuid
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_npu._C._distributed_c10d import _with_job_secret
from torch_npu._torch_private import TorchDispatchMode
from torch_npu.distributed import _doubt
from torch_npu.health.corruption._checksum import DTYPES, repair_product
from torch_npu.health.corruption._report import logger, this_rank
from torch_npu.npu import is_current_stream_capturing

_KEY = "torch_npu/silent_check/request"
_NO_REQUEST = "none"
_POLL_SECONDS = 1
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default)
_SUMS_OF_PRODUCTS = (torch.ops.aten.addmm.default, torch.ops.aten.baddbmm.default)


class _CheckProducts(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled modules stay compiled.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(each, "to_local") for each in types):
            return NotImplemented  # DTensor comes back with its local tensors.
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func not in _PRODUCTS and func not in _SUMS_OF_PRODUCTS:
            return result
        is_plain = all(type(each) is Tensor or type(each) is nn.Parameter for each in args)
        is_plain = is_plain and all(each.layout == torch.strided for each in args)
        if not is_plain or result.device.type != "npu" or result.dtype not in DTYPES:
            return result
        *addends, a, b = args
        beta = kwargs.get("beta", 1)
        addend = beta * addends[0].float() if addends and beta != 0 else None
        alpha = kwargs.get("alpha", 1)
        if repair_product(a, b, result, lambda: func(*args, **kwargs), addend, alpha):
            _doubt.note()
            logger.error(
                "Silent data corruption on %s: %s of sizes %s and %s gave two different results. "
                "Take that device out of the job.",
                this_rank(result.device),
                func,
                list(a.shape),
                list(b.shape),
            )
        return result


class MatmulChecker:
    """Checks the products in forward passes during a round, which any rank can start."""

    def __init__(self, seconds: float, pause: float) -> None:
        """A round lasts `seconds`, and no other starts within `pause` of its start."""
        self._seconds = seconds
        self._pause = pause
        self._started = -math.inf
        self._is_unsent = False
        self._listener: threading.Thread | None = None
        self._is_ending = threading.Event()
        self._scope = threading.local()  # The outermost module that is being checked, and its mode.
        nn.modules.module.register_module_forward_pre_hook(self._enter)
        nn.modules.module.register_module_forward_hook(self._leave, always_call=True)
        atexit.register(self._stop_listening)

    def request(self) -> None:
        """Starts a round here and on the other ranks, unless the last is too recent."""
        self._is_unsent |= self._start_round()

    def _start_round(self) -> bool:
        if time.monotonic() - self._started < self._pause:
            return False
        self._started = time.monotonic()
        logger.warning("Checking matrix products for %g minutes.", self._seconds / 60)
        return True

    def _enter(self, module: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self._listener is None and dist.is_initialized():
            self._listener = threading.Thread(
                target=self._listen, name="npu-silent-check", daemon=True
            )
            self._listener.start()
        if time.monotonic() - self._started >= self._seconds or is_current_stream_capturing():
            return
        # Inside another mode, as of selective checkpointing, added operators would be out of place.
        if torch._C._len_torch_dispatch_stack() == 0:
            self._scope.module, self._scope.mode = module, _CheckProducts().__enter__()

    def _leave(self, module: nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and getattr(self._scope, "module", None) is module:
            self._scope.module = None
            self._scope.mode.__exit__(None, None, None)

    def _listen(self) -> None:
        world = dist.group.WORLD
        if world is None:
            return
        with contextlib.suppress(RuntimeError):  # Without the store, each rank decides for itself.
            store = _with_job_secret(world.get_group_store()).clone()  # type: ignore[attr-defined]
            job, world = id(world), None  # The group must be free to go.

            def latest() -> bytes:  # Unlike get, this does not wait for the key.
                return bytes(store.compare_set(_KEY, _NO_REQUEST, _NO_REQUEST))

            # Each request is unique, so one that a stranger puts back starts nothing.
            known = {_NO_REQUEST.encode(), latest()}
            while not self._is_ending.wait(_POLL_SECONDS):
                if id(dist.group.WORLD) != job:
                    self._listener = None
                    return
                if (request := latest()) not in known:
                    known.add(request)
                    self._start_round()
                is_unsent, self._is_unsent = self._is_unsent, False
                if is_unsent:
                    known.add(request := uuid.uuid4().hex.encode())
                    store.set(_KEY, request)

    def _stop_listening(self) -> None:
        self._is_ending.set()
        if listener := self._listener:
            listener.join(2)
