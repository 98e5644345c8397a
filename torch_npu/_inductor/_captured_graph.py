"""One capture of a compiled graph, with the buffers that it reads and writes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu import npu
from torch_npu._inductor._launch import Call
from torch_npu._torch_private import (
    _construct_storage_from_data_pointer,
    _reinterpret_tensor,
    _storage_Use_Count,
    compute_required_storage_length,
    is_non_overlapping_and_dense_or_false,
)
from torch_npu.npu.graphs import NPUGraph


class GraphSignature(NamedTuple):
    """What the compiler knows about a graph's inputs and outputs, by position."""

    device: str
    static_inputs: tuple[int, ...]
    mutated_inputs: tuple[int, ...]
    visible_outputs: tuple[int, ...]
    saves_for_backward: bool
    is_backward: bool
    is_dynamic: bool


class _OutputView(NamedTuple):
    """A view of one of a replay's sources: its inputs, then its results."""

    source: int
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int  # In bytes, from the source's first element.
    dtype: torch.dtype

    def of(self, sources: Sequence[Any]) -> Any:
        source = sources[self.source]
        if source.dtype == self.dtype:
            offset = self.offset // self.dtype.itemsize
            return _reinterpret_tensor(source, self.size, self.stride, offset)
        start = (source.storage_offset() * source.itemsize + self.offset) // self.dtype.itemsize
        view = source.new_empty(0, dtype=self.dtype)
        return view.set_(source.untyped_storage(), start, self.size, self.stride)


class CapturedGraph:
    """The inputs at the positions `in_place` must be at the same addresses in every replay.

    The others are copied in. Results are copied out, except what only backward will read: that is
    saved in place, and the capture is busy until backward has let go of it.
    """

    def __init__(
        self,
        call: Call,
        signature: GraphSignature,
        inputs: list[Any],
        in_place: list[int],
        pool: Any,
    ) -> None:
        self.input_references: list[object] = []  # For its owner's weak references to those inputs.
        tensors = [index for index, each in enumerate(inputs) if isinstance(each, Tensor)]
        self._buffers = {
            each: _buffer_for(inputs[each]) for each in tensors if each not in in_place
        }
        self._mutated = [each for each in signature.mutated_inputs if each in self._buffers]
        self._dense = [each for each in self._buffers if _is_dense(inputs[each])]
        self._strided = [each for each in self._buffers if each not in self._dense]
        self._copy_in(inputs)  # The host driver runs the kernels, so indices must be valid.
        arguments = list(inputs)
        for index in tensors:
            arguments[index] = _non_owning_view(self._buffers.get(index, inputs[index]))
        self.graph = NPUGraph()
        outputs = _capture(self.graph, call, list(arguments), signature.device, pool)
        self._plan_outputs(signature, arguments, outputs)
        del outputs
        self.saved_storages = [
            each.untyped_storage() for each, is_saved in self._results if is_saved
        ]
        self._own_uses = self._uses()

    def is_busy(self) -> bool:
        """Whether a backward pass has yet to read what the last replay saved."""
        return self._uses() != self._own_uses

    def replay(self, inputs: list[Any]) -> list[Any]:
        """Runs the graph on `inputs`, and returns what the compiled call would."""
        self._copy_in(inputs)
        self.graph.replay()
        for index in self._mutated:
            inputs[index].data.copy_(self._buffers[index])  # Autograd has counted this write.
        sources = inputs + [each if is_saved else each.clone() for each, is_saved in self._results]
        return [
            each.of(sources) if isinstance(each, _OutputView) else each for each in self._outputs
        ]

    def _copy_in(self, inputs: list[Any]) -> None:
        if self._dense:
            buffers = [self._buffers[each] for each in self._dense]
            torch._foreach_copy_(buffers, [inputs[each] for each in self._dense])
        for index in self._strided:
            _span(self._buffers[index]).copy_(_span(inputs[index]))

    def _uses(self) -> list[int]:
        return [_storage_Use_Count(each._cdata) for each in self.saved_storages]

    def _plan_outputs(self, signature: GraphSignature, arguments: list[Any], outputs: Any) -> None:
        """Outputs share memory with each other and with the inputs as they did in the capture."""
        visible = {
            each.untyped_storage()
            for index, each in enumerate(outputs)
            if isinstance(each, Tensor) and index in signature.visible_outputs
        }
        # Backward may leave a gradient in a saved activation: in our copy, not in the caller's.
        reused = self._buffers if signature.is_backward else {}
        sources = {
            each.untyped_storage(): (index, each.storage_offset() * each.itemsize)
            for index, each in enumerate(arguments)
            if isinstance(each, Tensor) and index not in reused
        }
        self._results: list[tuple[Tensor, bool]] = []
        self._outputs: list[Any] = list(outputs)
        for index, output in enumerate(outputs):
            if not isinstance(output, Tensor):
                continue
            _check_plain(output)
            storage = output.untyped_storage()
            if storage not in sources:
                sources[storage] = len(arguments) + len(self._results), 0
                is_saved = signature.saves_for_backward and storage not in visible
                self._results.append((output.new_empty(0).set_(storage), is_saved))
            source, start = sources[storage]
            offset = int(output.storage_offset() * output.itemsize - start)
            self._outputs[index] = _OutputView(
                source, output.shape, output.stride(), offset, output.dtype
            )


@functools.cache
def _capture_stream(device: str) -> npu.Stream:
    return npu.Stream(device)


def _capture(graph: NPUGraph, call: Call, arguments: list[Any], device: str, pool: Any) -> Any:
    stream = _capture_stream(device)
    stream.wait_stream(npu.current_stream(device))
    with npu.stream(stream):
        # Data loaders and the watchdog go on with their work in other threads.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            outputs = call(arguments)
        except BaseException:
            graph.reset()
            raise
        graph.capture_end()
    return outputs


def _check_plain(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise RuntimeError("it takes or returns a sparse, conjugated or negated view")


def _is_dense(tensor: Tensor) -> bool:
    return bool(is_non_overlapping_and_dense_or_false(tensor))


def _span(tensor: Tensor) -> Tensor:
    """The memory from the first element to the last."""
    length = compute_required_storage_length(tensor.shape, tensor.stride(), 0)
    return tensor.as_strided((length,), (1,))


def _buffer_for(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _non_owning_view(tensor: Tensor) -> Tensor:
    """The same memory under a storage that does not own it, since a graph keeps its storages."""
    _check_plain(tensor)
    owner = tensor.untyped_storage()
    storage = _construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
