"""Finds what `torch.distributed.checkpoint` would leave out of a save or a load without a word."""

import contextlib
import io
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from torch_npu._errors import ErrCode, dist_error
from torch_npu._torch_private import tree_leaves
from torch_npu._torch_private.checkpoint import ShardedTensor, flatten_state_dict

# The way to a value: a dict's keys as strings, and a list's indices.
Keys = tuple[str | int, ...]
_MAX_LISTED_KEYS = 10


def as_dicts(state: dict[str, Any]) -> dict[str, Any]:
    """`state`, with each `Stateful` replaced by its state dict."""
    # Sorted, because `state_dict` may run collectives.
    return {
        key: state[key].state_dict() if isinstance(state[key], Stateful) else state[key]
        for key in sorted(state, key=str)
    }


def hand_back(dicts: dict[str, Any], state: dict[str, Any]) -> None:
    """Gives `state` what has been loaded into the result of `as_dicts`."""
    for key, loaded in dicts.items():
        if isinstance(state[key], Stateful):
            state[key].load_state_dict(loaded)
        else:
            state[key] = loaded


def copy_to_host(state: dict[str, Any]) -> Any:
    """A copy that training can no longer change."""
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=False,
        use_non_blocking_copy=False,
    )
    with contextlib.closing(DefaultStager(options)) as stager:
        return stager.stage(state)


def can_copy_to_host(flat: dict[str, Any]) -> bool:
    """PyTorch cannot do that to a ShardedTensor."""
    return not any(isinstance(value, ShardedTensor) for value in flat.values())


def check_no_nested_dtensors(flat: dict[str, Any]) -> None:
    """PyTorch looks into dicts and lists. Of anything else, it pickles one rank's copy."""
    for name, value in flat.items():
        if not isinstance(value, torch.Tensor) and _holds_shards(value):
            raise ValueError(
                f"{name!r} is a {type(value).__name__} that holds DTensors, so only one rank's "
                "shards would be saved. Give its state_dict(), or a dict or list of the tensors."
                + dist_error(ErrCode.PARAM)
            )


def _holds_shards(value: object) -> bool:
    leaves = tree_leaves(value.state_dict() if isinstance(value, Stateful) else value)
    return any(
        isinstance(each, DTensor) and not all(place.is_replicate() for place in each.placements)
        for each in leaves
    )


class RequestedKeys:
    """What one or more ranks ask a load for."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.names = set(flatten_state_dict(state)[0])
        self.branches = set(_branches(state, ()))

    def add(self, other: "RequestedKeys") -> None:
        """Takes in another rank's request."""
        self.names |= other.names
        self.branches |= other.branches

    def check_covers(self, checkpoint: Path) -> None:
        """Raises if the checkpoint has values that nobody has a place for."""
        try:
            metadata = FileSystemReader(checkpoint).read_metadata()
        except (pickle.UnpicklingError, EOFError) as error:
            raise ValueError(
                f"{checkpoint / '.metadata'} is damaged: {error}" + dist_error(ErrCode.VALUE)
            ) from error
        saved = metadata.planner_data or {name: (name,) for name in metadata.state_dict_metadata}
        self.check_has_places(saved, str(checkpoint))

    def check_has_places(self, saved: Mapping[str, Keys], source: str) -> None:
        """The same for the values of `source`, by their names."""
        left_out = self._left_out(saved)
        if not left_out:
            return
        listed = ", ".join(left_out[:_MAX_LISTED_KEYS])
        if len(left_out) > _MAX_LISTED_KEYS:
            listed += f" and {len(left_out) - _MAX_LISTED_KEYS} more"
        raise ValueError(
            f"state has no place for {listed} of {source}, so nothing was loaded. Create those "
            "entries first, or pass strict=False to leave them out. A new optimizer gets its own "
            "from torch.distributed.checkpoint.state_dict.get_optimizer_state_dict(model, "
            "optimizer)." + dist_error(ErrCode.PARAM)
        )

    def _left_out(self, saved: Mapping[str, Keys]) -> list[str]:
        # For each value without a place: the innermost dict or list that does exist.
        holders = {
            name: self._holder(keys) for name, keys in saved.items() if name not in self.names
        }
        # `state` chooses among a checkpoint's entries, and so does a dict without its optimizer.
        choosing = {(), *(at for name, at in holders.items() if _is_optimizer(saved[name], at))}
        choosing &= {keys[:-1] for keys in self.branches}  # An empty one has chosen nothing.
        return sorted(name for name, holder in holders.items() if holder not in choosing)

    def _holder(self, keys: Keys) -> Keys:
        starts = (keys[:length] for length in range(len(keys) - 1, 0, -1))
        return next((start for start in starts if start in self.branches), ())


def _is_optimizer(keys: Keys, holder: Keys) -> bool:
    """Whether the keys lead through an optimizer's state dict that is a value of the holder."""
    match keys[len(holder) :]:
        case (str(), str(inner), *_):
            return inner.partition(".")[0] == "param_groups"
    return False


def _branches(value: object, keys: Keys) -> Iterator[Keys]:
    children: Iterable[tuple[str | int, object]] = ()
    if isinstance(value, Mapping):
        children = ((str(key), child) for key, child in value.items())
    elif isinstance(value, list):
        children = (each for each in enumerate(value) if isinstance(each[1], Mapping | list))
    for key, child in children:
        yield (*keys, key)
        yield from _branches(child, (*keys, key))


class InPlaceLoadPlanner(DefaultLoadPlanner):
    """PyTorch's would put the value of key 0 under a new key "0", and replace a nested module."""

    def set_up_planner(self, state_dict: dict[str, Any], *arguments: Any, **options: Any) -> None:
        values = flatten_state_dict(state_dict)[0]  # Before PyTorch puts None for each object.
        self._objects = {name: each for name, each in values.items() if isinstance(each, Stateful)}
        super().set_up_planner(state_dict, *arguments, **options)

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        loaded = torch.load(value, weights_only=False)
        put_value(self.original_state_dict, self.mappings[name], self._objects.get(name), loaded)


def put_value(holder: Any, keys: Keys, present: object, loaded: object) -> None:
    """Puts a loaded value in the place of the `present` one, or into it if that is an object."""
    if isinstance(present, Stateful) and isinstance(loaded, Stateful):
        present.load_state_dict(loaded.state_dict())
        loaded = present
    *outer, last = keys
    for key in outer:
        holder = holder[_own_key(holder, key)]
    holder[_own_key(holder, last)] = loaded


def _own_key(holder: Any, saved: str | int) -> Any:
    if not isinstance(holder, Mapping) or saved in holder:
        return saved
    return next(key for key in holder if str(key) == saved)
