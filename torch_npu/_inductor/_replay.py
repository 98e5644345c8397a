"""`mode="reduce-overhead"`: decides for each call whether to run, capture or replay."""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torch_npu import _C, npu
from torch_npu._errors import ErrCode, pta_error
from torch_npu._inductor._launch import Call
from torch_npu._inductor._recording import Recording, Signature
from torch_npu._warnings import warn
from torch_npu.npu._recovery import restarts

__all__ = ["Replayer", "Signature"]

MOST_RECORDINGS = 128

# Storages that graphs use in place, and their addresses. None for one that has moved since, as
# FSDP's unsharded parameters do: that is copied like any other input.
_addresses: "weakref.WeakKeyDictionary[UntypedStorage, int | None]" = weakref.WeakKeyDictionary()
# Captures share a stream.
_capturing = threading.Lock()


def _stays(tensor: Tensor, is_static: bool) -> bool:
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    known = _addresses.setdefault(storage, address) if is_static else _addresses.get(storage)
    if known is not None and known != address:
        _addresses[storage] = None
    return known == address


def _drop(recordings: list[Recording], _: object) -> None:
    recordings.clear()


class Replayer:
    """Stands for a compiled graph. A kind of call is captured when it comes for the second time."""

    def __init__(self, call: Call, signature: Signature, problem: str, must_capture: bool) -> None:
        self._call = call
        self._signature = signature
        self._static = frozenset(signature.static_inputs)
        self._index = torch.device(signature.device).index
        self._restarts = restarts[self._index]
        self._problem = problem
        self._must_capture = must_capture
        self._reported: set[str] = set()
        self._recordings: dict[tuple[Any, ...], list[Recording]] = {}
        self._lock = threading.Lock()  # Guards the recordings and their buffers.

    def __call__(self, inputs: list[Any]) -> Any:
        if npu.is_current_stream_capturing():  # The caller's graph takes the kernels.
            return self._call(inputs)
        with self._lock:
            recording = None if self._problem else self._recording_for(inputs)
            if recording is not None:
                outputs = recording.replay(inputs)
                inputs.clear()
                return outputs
        if self._problem:
            self._report(self._problem)
        return self._call(inputs)

    def _recording_for(self, inputs: list[Any]) -> Recording | None:
        if self._restarts != restarts[self._index]:
            self._restarts = restarts[self._index]
            self._forget()
        key, in_place = self._kind_of(inputs)
        known = self._recordings.get(key)
        if known is None:
            self._note_first(key)
            return None
        for recording in known:
            if not recording.is_busy():
                return recording
        return self._record(key, inputs, in_place)

    def _kind_of(self, inputs: list[Any]) -> tuple[tuple[Any, ...], list[int]]:
        # Replays on two streams could overlap, so they must not share buffers.
        key: list[Any] = [_C.current_stream(self._index)]
        in_place = []
        for index, each in enumerate(inputs):
            if not isinstance(each, Tensor):
                key.append(each)
                continue
            stays = each.layout is torch.strided and _stays(each, index in self._static)
            key.append(each.data_ptr() if stays else None)
            if stays:
                in_place.append(index)
            if self._signature.is_dynamic:
                key += each.shape, each.stride()
        return tuple(key), in_place

    def _note_first(self, key: tuple[Any, ...]) -> None:
        if len(self._recordings) >= 8 * MOST_RECORDINGS:
            self._recordings = {each: found for each, found in self._recordings.items() if found}
            self._report("the shapes or addresses of its inputs do not repeat")
        self._recordings[key] = []

    def _record(
        self, key: tuple[Any, ...], inputs: list[Any], in_place: list[int]
    ) -> Recording | None:
        if sum(map(len, self._recordings.values())) >= MOST_RECORDINGS:
            self._report(
                f"it has {MOST_RECORDINGS} captures already, for other shapes or addresses"
            )
            return None
        try:
            with _capturing, torch.no_grad():
                recording = Recording(
                    self._call, self._signature, inputs, in_place, self._shared_pool(key[0])
                )
        except torch.distributed.DistError:
            raise
        except RuntimeError as error:
            # A capture changes nothing, so the call can still run. A real fault will show there.
            cause = str(error).partition("\n")[0]
            self._problem = f"the capture failed: {cause.rstrip('.')}"
            self._forget()
            return None
        _addresses.update((storage, storage.data_ptr()) for storage in recording.lent)
        # Inductor keeps this object for good, so recordings must go with their model.
        alike = self._recordings[key]
        recording.watches += [
            weakref.ref(inputs[each].untyped_storage(), functools.partial(_drop, alike))
            for each in in_place
        ]
        alike.append(recording)
        return recording

    def _forget(self) -> None:
        while self._recordings:
            self._recordings.popitem()[1].clear()  # Each list and its recordings form a cycle.

    def _shared_pool(self, stream: Any) -> Any:
        """Recordings that lend nothing and run in turn can overwrite each other's memory."""
        if not self._signature.saves_for_backward:
            for key, found in self._recordings.items():
                for recording in found:
                    if key[0] == stream:
                        return recording.graph.pool()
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
