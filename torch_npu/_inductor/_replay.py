"""`mode="reduce-overhead"`: decides for each call whether to run, capture or replay."""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_npu import _C, npu
from torch_npu._errors import ErrCode, pta_error
from torch_npu._inductor._captured_graph import CapturedGraph, GraphSignature
from torch_npu._inductor._launch import Call
from torch_npu._warnings import warn
from torch_npu.npu._recovery import restarts

__all__ = ["GraphReplayer", "GraphSignature"]

MAX_CAPTURES = 128

# Storages that graphs use in place, and their addresses. None for one that has moved since, as
# FSDP's unsharded parameters do: that is copied like any other input.
_addresses: "weakref.WeakKeyDictionary[UntypedStorage, int | None]" = weakref.WeakKeyDictionary()
# Captures share a stream.
_capture_lock = threading.Lock()


def _has_static_address(tensor: Tensor, is_static: bool) -> bool:
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    known = _addresses.setdefault(storage, address) if is_static else _addresses.get(storage)
    if known is not None and known != address:
        _addresses[storage] = None
    return known == address


def _drop(captures: list[CapturedGraph], _: object) -> None:
    captures.clear()


class GraphReplayer:
    """Stands for a compiled graph. A kind of call is captured when it comes for the second time."""

    def __init__(
        self, call: Call, signature: GraphSignature, problem: str, must_capture: bool
    ) -> None:
        self._call = call
        self._signature = signature
        self._static = frozenset(signature.static_inputs)
        self._index = torch.device(signature.device).index
        self._restarts = restarts[self._index]
        self._problem = problem
        self._must_capture = must_capture
        self._reported: set[str] = set()
        self._captures: dict[tuple[Any, ...], list[CapturedGraph]] = {}
        self._lock = threading.Lock()  # Guards the captures and their buffers.

    def __call__(self, inputs: list[Any]) -> Any:
        if npu.is_current_stream_capturing():  # The caller's graph takes the kernels.
            return self._call(inputs)
        with self._lock:
            capture = None if self._problem else self._capture_for(inputs)
            if capture is not None:
                outputs = capture.replay(inputs)
                inputs.clear()
                return outputs
        if self._problem:
            self._report(self._problem)
        return self._call(inputs)

    def _capture_for(self, inputs: list[Any]) -> CapturedGraph | None:
        if self._restarts != restarts[self._index]:
            self._restarts = restarts[self._index]
            self._drop_captures()
        key, in_place = self._key_of(inputs)
        known = self._captures.get(key)
        if known is None:
            self._note_first_call(key)
            return None
        for capture in known:
            if not capture.is_busy():
                return capture
        return self._capture(key, inputs, in_place)

    def _key_of(self, inputs: list[Any]) -> tuple[tuple[Any, ...], list[int]]:
        # Replays on two streams could overlap, so they must not share buffers.
        key: list[Any] = [_C.current_stream(self._index)]
        in_place = []
        for index, each in enumerate(inputs):
            if not isinstance(each, Tensor):
                key.append(each)
                continue
            is_in_place = each.layout is torch.strided and _has_static_address(
                each, index in self._static
            )
            key.append(each.data_ptr() if is_in_place else None)
            if is_in_place:
                in_place.append(index)
            if self._signature.is_dynamic:
                key += each.shape, each.stride()
        return tuple(key), in_place

    def _note_first_call(self, key: tuple[Any, ...]) -> None:
        if len(self._captures) >= 8 * MAX_CAPTURES:
            self._captures = {each: found for each, found in self._captures.items() if found}
            self._report("the shapes or addresses of its inputs do not repeat")
        self._captures[key] = []

    def _capture(
        self, key: tuple[Any, ...], inputs: list[Any], in_place: list[int]
    ) -> CapturedGraph | None:
        if sum(map(len, self._captures.values())) >= MAX_CAPTURES:
            self._report(f"it has {MAX_CAPTURES} captures already, for other shapes or addresses")
            return None
        try:
            with _capture_lock, torch.no_grad():
                capture = CapturedGraph(
                    self._call, self._signature, inputs, in_place, self._shared_pool(key[0])
                )
        except torch.distributed.DistError:
            raise
        except RuntimeError as error:
            # A capture changes nothing, so the call can still run. A real fault will show there.
            cause = str(error).partition("\n")[0]
            self._problem = f"the capture failed: {cause.rstrip('.')}"
            self._drop_captures()
            return None
        _addresses.update((storage, storage.data_ptr()) for storage in capture.saved_storages)
        # Inductor keeps this object for good, so captures must go with their model.
        captures = self._captures[key]
        capture.input_references += [
            weakref.ref(inputs[each].untyped_storage(), functools.partial(_drop, captures))
            for each in in_place
        ]
        captures.append(capture)
        return capture

    def _drop_captures(self) -> None:
        while self._captures:
            self._captures.popitem()[1].clear()  # Each list and its captures form a cycle.

    def _shared_pool(self, stream: Any) -> Any:
        """Captures that save nothing and run in turn can overwrite each other's memory."""
        if not self._signature.saves_for_backward:
            for key, found in self._captures.items():
                for capture in found:
                    if key[0] == stream:
                        return capture.graph.pool()
        return None

    def _report(self, reason: str) -> None:
        message = f"A compiled graph cannot be captured as an NPUGraph, because {reason}."
        if self._must_capture:
            raise RuntimeError(
                f"{message} triton.cudagraph_or_error is set." + pta_error(ErrCode.NOT_SUPPORT)
            )
        if reason not in self._reported:
            self._reported.add(reason)
            warn(f"{message} It runs without capture.", stacklevel=1)
