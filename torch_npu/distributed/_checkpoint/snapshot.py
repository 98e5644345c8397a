"""One rank's state as a slot's content: the index's length, the index, and the tensors' bytes."""

import math
import pickle
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private.checkpoint import (
    ShardedTensor,
    flatten_state_dict,
    unflatten_state_dict,
)
from torch_npu.distributed._checkpoint.slots import Header, Slot
from torch_npu.distributed._checkpoint.state_dicts import (
    Keys,
    RequestedKeys,
    can_copy_to_host,
    check_no_nested_dtensors,
    put_value,
)

_ALIGNMENT = 64
_Place = tuple[torch.dtype, tuple[int, ...], int]  # The last is the offset.
Layout = dict[str, Any]  # The DTensors' specs, which a slot cannot hold.


class _Index(NamedTuple):
    keys: dict[str, Keys]
    values: dict[str, Any]
    # A tensor's sharding, and where this rank's parts of it lie.
    tensors: dict[str, tuple[str, list[_Place]]]


class Snapshot:
    """The plan of a save. It refers to the state's tensors until `write` has copied them."""

    def __init__(self, state: dict[str, Any]) -> None:
        flat, keys = flatten_state_dict(state)
        check_no_nested_dtensors(flat)
        index, end = _Index(dict(keys), {}, {}), 0
        self.layout = _layout_of(flat)
        self._parts: list[tuple[torch.Tensor, int]] = []
        for name, value in flat.items():
            if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
                index.values[name] = value
                continue
            sharding, parts = _local_parts(value)
            index.tensors[name] = sharding, []
            for part in parts:
                index.tensors[name][1].append((part.dtype, tuple(part.shape), end))
                self._parts.append((part, end))
                end += _aligned(part.nbytes)
        pickled = pickle.dumps(tuple(index))
        self._index = len(pickled).to_bytes(8, "little") + pickled
        self.size = _aligned(len(self._index)) + end

    def write(self, slot: Slot, header: Header) -> None:
        """Copies on the current stream, after the work that is queued there, and waits for it."""
        content, checksum = slot.content(), header.start_checksum()
        content[: len(self._index)] = self._index
        start = _aligned(len(self._index))
        checksum.update(content[:start])
        for part, offset in self._parts:
            place = content[start + offset :][: _aligned(part.nbytes)]
            _as_tensor(place, part.dtype, part.shape).copy_(part)
            checksum.update(place)  # While it is in the cache.
        slot.header = header._replace(checksum=checksum.intdigest(), is_whole=True)


def restore(slot: Slot, state: dict[str, Any], strict: bool) -> Layout | None:
    """Fills `state` in place from an intact slot. If they do not fit, it changes nothing.

    Returns what `read` needs, unless `state` is only a part of what was saved.
    """
    (index, data), source = _open(slot), f"step {slot.header.step} in memory"
    flat, keys = flatten_state_dict(state)
    if strict:
        RequestedKeys(state).check_has_places(index.keys, source)
    copies: list[tuple[torch.Tensor, _Place]] = []
    for name, value in flat.items():
        if name not in index.keys:
            raise ValueError(f"There is no {name} in {source}." + dist_error(ErrCode.PARAM))
        if name in index.tensors:
            saved, places = index.tensors[name]
            sharding, parts = _local_parts(value) if torch.is_tensor(value) else ("no tensor", [])
            if sharding != saved:
                raise ValueError(
                    f"{name} is {sharding} in state, but {saved} in {source}. Only a "
                    "CheckpointFolder can change the sharding." + dist_error(ErrCode.PARAM)
                )
            copies += zip(parts, places, strict=True)
    for part, (dtype, shape, offset) in copies:
        part.copy_(_as_tensor(data[offset:], dtype, shape))
    for name in flat.keys() & index.values.keys():
        put_value(state, keys[name], flat[name], index.values[name])
    return _layout_of(flat) if flat.keys() == index.keys.keys() else None


def read(slot: Slot, layout: Layout) -> dict[str, Any]:
    """The state in an intact slot, on the host. It shares the slot's memory."""
    index, data = _open(slot)
    flat = dict(index.values)
    for name, (_, places) in index.tensors.items():
        ((dtype, shape, offset),) = places
        flat[name] = _as_tensor(data[offset:], dtype, shape)
        if name in layout:  # `from_local` would move it to the device.
            flat[name] = DTensor(flat[name], layout[name], requires_grad=False)
    return unflatten_state_dict({name: flat[name] for name in index.keys}, index.keys)


def pickled_part(slot: Slot) -> memoryview:
    """The index with its length. Whoever can write it can run code in the rank that loads it."""
    content = slot.content()
    return content[: 8 + int.from_bytes(content[:8], "little")]


def _open(slot: Slot) -> tuple[_Index, memoryview]:
    pickled = pickled_part(slot)
    return _Index(*pickle.loads(pickled[8:])), slot.content()[_aligned(len(pickled)) :]


def _layout_of(flat: dict[str, Any]) -> Layout | None:
    if not can_copy_to_host(flat):
        return None
    return {name: value._spec for name, value in flat.items() if isinstance(value, DTensor)}


@torch.no_grad()
def _local_parts(tensor: Any) -> tuple[str, list[torch.Tensor]]:
    """A text that is equal for tensors of which this rank has the same elements, and those."""
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        where = f" as {tensor.placements} at {mesh.get_coordinate()} of {mesh.shape}"
        parts = [tensor.to_local()]
    elif isinstance(tensor, ShardedTensor):
        where = f" from {[shard.metadata.shard_offsets for shard in tensor.local_shards()]}"
        parts = [shard.tensor for shard in tensor.local_shards()]
    else:
        where, parts = "", [tensor]
    return f"{list(tensor.size())}{where}", [part.detach() for part in parts]


def _as_tensor(memory: memoryview, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=count).view(shape)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
