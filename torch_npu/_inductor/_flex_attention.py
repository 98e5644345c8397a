"""Keeps `flex_attention` whole in a compiled graph, since Inductor's lowering needs Triton."""

import functools
from typing import Any

import torch
from torch.fx.graph import CodeGen

from torch_npu._inductor._operators import function_source
from torch_npu._torch_private import tree_map_only
from torch_npu._torch_private.inductor import Subgraph, lowering


class _Mod:
    """A traced `score_mod` or `mask_mod`. Inductor writes an operator's arguments with `repr`."""

    def __init__(self, subgraph: Subgraph) -> None:
        self._name = f"npu_{subgraph.name}"
        self._source = function_source(self._name, subgraph.graph_module, CodeGen())

    def __repr__(self) -> str:
        return f"npu_launch.function({self._name!r}, {self._source!r}, globals())"


def _lower(operator: Any, *arguments: Any) -> Any:
    if arguments[0].get_device().type != "npu":
        return None  # On to Inductor's own lowering.
    call = lowering.fallback_handler(operator, add_to_fallback_set=False)
    return call(*tree_map_only(Subgraph, _Mod, arguments))


def register() -> None:
    """Makes graphs call the device's kernels for the two operators."""
    operators: Any = torch.ops.higher_order
    for each in operators.flex_attention, operators.flex_attention_backward:
        lowering.user_lowerings[each] = functools.partial(_lower, each)
