"""Expands a rule for one mesh dimension into a DTensor strategy for the whole mesh."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import Partial, Placement, Replicate, Shard

import torch_npu.ops  # noqa: F401
from torch_npu._torch_private import OpOverload, fill_defaults
from torch_npu._torch_private.dtensor import (
    DTensorSpec,
    OpSchema,
    OpStrategy,
    RuntimeSchemaInfo,
    TensorMeta,
    _StridedShard,
    expand_to_full_mesh_op_strategy,
)

REPLICATE = Replicate()


class Sharding(NamedTuple):
    """Placements with which an operator needs no collective.

    Inputs are named as in the schema, and the others are replicated. `units` is for a dimension of
    the first input that can only be cut into equal parts: it counts what must stay whole.
    """

    results: Sequence[Placement]
    inputs: Mapping[str, Placement]
    units: int | None = None


# Gets the arguments by name, with a TensorMeta for each tensor.
Rule = Callable[[Any], Iterable[Sharding]]
# Gets the same, and names the input, if any, that must keep the placements that it has.
FixedInput = Callable[[Any], str | None]
Handler = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any]

rules: dict[OpOverload, Rule] = {}
_fixed_inputs: dict[OpOverload, FixedInput | None] = {}


def rule(*ops: OpOverload, fixed_input: FixedInput | None = None) -> Callable[[Rule], Rule]:
    """Registers a function that lists the operators' shardings along one mesh dimension."""

    def register(function: Rule) -> Rule:
        for op in ops:
            rules[op], _fixed_inputs[op] = function, fixed_input
            has_lists = any(str(each.type) == "List[Tensor]" for each in op._schema.arguments)
            DTensor._op_dispatcher.sharding_propagator.register_op_strategy(
                op, _strategy, RuntimeSchemaInfo(static_argnum=0, needs_pytree=has_lists)
            )
        return function

    return register


def handler(*ops: OpOverload) -> Callable[[Handler], Handler]:
    """For what a strategy cannot express: the function does all that DTensor would."""

    def register(function: Handler) -> Handler:
        handlers: dict[OpOverload, Any] = DTensor._op_dispatcher._custom_op_handlers
        handlers.update(dict.fromkeys(ops, function))
        return function

    return register


def aligned(tensor: TensorMeta | None, shape: Sequence[int], dim: int) -> Placement:
    """The placement of a tensor that broadcasts to `shape`, when that is sharded along `dim`."""
    if tensor is None:
        return REPLICATE
    own = dim - len(shape) + len(tensor.shape)
    return Shard(own) if own >= 0 and tensor.shape[own] == shape[dim] else REPLICATE


def gradient_of(placement: Placement) -> Placement:
    """For an input of a sharded computation: each rank finds a part of a replica's gradient."""
    return Partial() if placement == REPLICATE else placement


def _strategy(schema: OpSchema) -> OpStrategy:
    op = schema.op
    values, _ = fill_defaults(op._schema, schema.args_meta, {})
    arguments = dict(zip((each.name for each in op._schema.arguments), values, strict=True))
    tensors = [name for name, value in arguments.items() for _ in range(_count_tensors(value))]
    results = len(op._schema.returns)

    rows: list[list[Any]] = [[REPLICATE] * (results + len(tensors))]
    units: dict[Placement, int] = {}
    for sharding in rules[op](SimpleNamespace(**arguments)):
        row = [*sharding.results, *(sharding.inputs.get(name, REPLICATE) for name in tensors)]
        rows.append(row)
        if sharding.units is None:
            rows.extend(_strided_forms(row, schema))
        else:
            units[row[results]] = sharding.units

    def keeps_units_whole(first: DTensorSpec) -> bool:
        sizes = list(zip(first.placements, first.mesh.shape, strict=True))
        return all(
            count % math.prod(size for each, size in sizes if each == placement) == 0
            for placement, count in units.items()
        )

    expanded = expand_to_full_mesh_op_strategy(
        schema.get_mesh_from_args(), schema, rows, input_index=results, allow_uneven_sharding=True
    )
    chosen = [each for each in expanded.strategies if keeps_units_whole(each.input_spec(0))]
    if (fixed_input := _fixed_inputs[op]) and (name := fixed_input(SimpleNamespace(**arguments))):
        place = tensors.index(name)
        given = schema.args_strategy[place].strategies[0].output_spec.placements
        chosen = [each for each in chosen if each.input_spec(place).placements == given]
    return OpStrategy(chosen)


def _count_tensors(value: object) -> int:
    if isinstance(value, TensorMeta):
        return 1
    return sum(map(_count_tensors, value)) if isinstance(value, list | tuple) else 0


def _strided_forms(row: list[Placement], schema: OpSchema) -> Iterator[list[Placement]]:
    """The row for interleaved shards, which flattening batch and a sharded sequence makes."""
    given = (each for tensor in schema.args_strategy for each in tensor.strategies)
    placements = [placement for each in given for placement in each.output_spec.placements]
    for factor in dict.fromkeys(p.split_factor for p in placements if isinstance(p, _StridedShard)):
        yield [
            _StridedShard(each.dim, split_factor=factor) if isinstance(each, Shard) else each
            for each in row
        ]
