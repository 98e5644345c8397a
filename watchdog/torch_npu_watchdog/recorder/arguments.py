"""What the arguments of PyTorch's `c10d` operators say about a call. No tensor's data is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_npu_watchdog.board.names import SCALAR_TYPES, operation_name
from torch_npu_watchdog.board.records import Call

_REDUCTIONS = {
    each.value: name for name, each in torch.distributed.ReduceOp.RedOpType.__members__.items()
}
_SCALAR_TYPES = {dtype: name for name, dtype in SCALAR_TYPES.items()}

Shapes = tuple[torch.Size, ...]


class Schema:
    """Where an operator has each argument. Outputs come first, then inputs, then the group."""

    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        def place(*names: str) -> int:
            return next((arguments.index(name) for name in names if name in arguments), 0)

        self.op = "monitored_barrier" if "monitored" in name else operation_name(name)
        self.is_coalesced = "coalesced" in name
        self.group = place("process_group")
        # 0 for one that it lacks.
        self.reduction, self.tag = place("reduce_op"), place("tag")
        self.peer = place("root_rank", "dst", "src")
        self.splits = place("output_split_sizes")


def tensors_in(argument: Any) -> list[Tensor]:
    """The tensors in a tensor, a list, or a list of lists."""
    if type(argument) is not list:
        return [argument]
    if argument and type(argument[0]) is list:
        return [tensor for each in argument for tensor in each]
    return argument


@dataclass(frozen=True)
class Arguments:
    """All that tells one call from another. Ranks are the group's."""

    schema: Schema
    outputs: Shapes
    inputs: Shapes
    dtype: torch.dtype
    reduction: int | None
    peer: int  # Or root. -1 for none.
    tag: int
    splits: tuple[tuple[int, ...], ...]  # Of the output and the input.

    @property
    def scalar_type(self) -> str:
        """The dtype by its name in a dump, as in "Float"."""
        name = str(self.dtype).removeprefix("torch.")
        return _SCALAR_TYPES.get(name, name.capitalize())

    @property
    def input_bytes(self) -> int:
        """How much this rank contributes."""
        moves_data = self.schema.op != "recv" and "barrier" not in self.schema.op
        return sum(map(math.prod, self.inputs)) * self.dtype.itemsize * moves_data

    def sizes(self, shapes: Shapes) -> list[int] | None:
        """Shapes as a dump shows them.

        A list counts as its tensors stacked, or laid flat if they differ.
        """
        if not shapes or "barrier" in self.schema.op:
            return None
        if len(set(shapes)) > 1:
            return [sum(map(math.prod, shapes))]
        return [len(shapes)] * (len(shapes) > 1) + list(shapes[0])

    def as_call(self, members: list[int]) -> Call:
        """The call as the board shows it. `members` are the group's global ranks."""
        op, size = self.schema.op, len(members)
        if "barrier" in op:
            return Call(op)
        call = Call(op, dtype=str(self.dtype).removeprefix("torch."), tag=self.tag)
        if self.reduction is not None:
            call.reduction = _REDUCTIONS.get(self.reduction, str(self.reduction))
        if 0 <= self.peer < size and op not in ("send", "recv"):
            call.root = members[self.peer]
        sends, expects = list(map(math.prod, self.inputs)), list(map(math.prod, self.outputs))
        if op == "all_gather":
            sends, expects = [sum(sends)], self._by_rank(expects, size)
        elif op == "reduce_scatter":
            sends, expects = self._by_rank(sends, size), [sum(expects)]
        elif op == "all_to_all" and self.splits:
            expects = _split(self.outputs[0], self.splits[0], size)
            sends = _split(self.inputs[0], self.splits[1], size)
        elif op != "all_to_all":
            sends = expects = [sum(expects if op == "scatter" else sends)]
        if len(counts := {*sends, *expects}) == 1:
            (call.count,) = counts
        else:
            call.count, call.sends, call.expects = -1, sends, expects
        return call

    def _by_rank(self, counts: list[int], size: int) -> list[int]:
        is_list = len(counts) == size and not self.schema.is_coalesced
        return counts if is_list else [sum(counts) // size]


def signed_part(call: Call) -> bytes:
    """What all members of a collective, or both ends of a transfer, must agree on."""
    counts: object = call.count
    if call.op == "all_to_all":  # Each rank has its own.
        counts = None
    elif call.count < 0:
        counts = call.expects if call.op == "all_gather" else call.sends
    op = "transfer" if call.op in ("send", "recv") else call.op
    return repr((op, counts, call.dtype, call.reduction, call.root)).encode()


def _split(shape: torch.Size, rows: tuple[int, ...], size: int) -> list[int]:
    return [each * math.prod(shape[1:]) for each in rows] or [math.prod(shape) // size]
