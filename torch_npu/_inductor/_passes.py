"""What changes in a graph with `npu` tensors, at three points of Inductor's work."""

import functools
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from torch_npu._driver import chosen
from torch_npu._inductor import _kernels, _operators
from torch_npu._inductor._options import check_backend, generates_kernels, wanted_backend
from torch_npu._inductor._replay_code import uses_streams
from torch_npu._torch_private import tree_leaves
from torch_npu._torch_private.inductor import (
    CustomGraphModulePass,
    CustomGraphPass,
    autograd_config,
    get_hash_for_files,
)


@functools.cache
def _source_hash() -> str:
    return get_hash_for_files(tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))).hex()


class _CacheKeyMixin:
    def uuid(self) -> str:
        """Part of every cache key, so that no process is handed code that was made for another."""
        return f"{chosen().name} {generates_kernels()} {wanted_backend()[0]} {_source_hash()}"


def _gives_npu_tensor(node: Node) -> bool:
    values = tree_leaves(node.meta.get("val", node.meta.get("example_value")))
    return any(isinstance(each, torch.Tensor) and each.device.type == "npu" for each in values)


def _nodes(module: torch.nn.Module | None) -> Iterator[Node]:
    assert module is not None
    for each in module.modules():
        if isinstance(each, GraphModule):
            yield from each.graph.nodes


class PreGradPass(_CacheKeyMixin, CustomGraphPass):
    """Keeps operators whole if no kernel will put their pieces together again."""

    def __call__(self, graph: Graph) -> None:
        if any(map(_gives_npu_tensor, graph.nodes)):
            check_backend()
            # This traces the graph once more, which would drop the order between streams.
            if not generates_kernels() and not any(map(uses_streams, _nodes(graph.owning_module))):
                # Inductor has set both for the graph in hand, and restores them afterwards.
                autograd_config.selective_decompose = True
                torch.fx.traceback.should_preserve_node_meta = True  # Checkpointing's marks.


class JointGraphPass(_CacheKeyMixin, CustomGraphPass):
    """Saves the results of random operators: PyTorch can draw again only on its own devices."""

    def __call__(self, graph: Graph) -> None:
        for node in graph.nodes:
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            if is_random and "recompute" in node.meta and _gives_npu_tensor(node):
                for each in (node, *_operators.results_of(node)):
                    each.meta["recompute"] = CheckpointPolicy.MUST_SAVE


class PreLoweringPass(_CacheKeyMixin, CustomGraphModulePass):
    """Marks the nodes for which no kernel is to be generated."""

    def __call__(self, gm: GraphModule) -> None:
        prepare = (
            _kernels.mark_miscompiled_as_fallback
            if generates_kernels()
            else _operators.mark_as_fallback
        )
        for node in _nodes(gm):
            prepare(node)
