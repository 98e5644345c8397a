"""The lines that put a compiled graph under `mode="reduce-overhead"`.

Inductor's own capture takes CUDA only. Being part of the generated module, these lines also come
back from its caches.
"""

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from torch_npu._inductor._captured_graph import GraphSignature
from torch_npu._torch_private import tree_leaves
from torch_npu._torch_private.inductor import TracingContext, V, config


def uses_streams(node: torch.fx.Node) -> bool:
    """Whether the node orders streams, or runs on one that the program has selected."""
    target = getattr(node.target, "default", node.target)
    is_ordering = getattr(target, "namespace", "") == "streams"
    return is_ordering or node.meta.get("custom", {}).get("stream") is not None


def replay_code() -> str:
    """For the graph that Inductor is compiling. Empty unless it was asked to capture it."""
    if not config.triton.cudagraphs:
        return ""
    graph = V.graph.orig_gm.graph
    values = [each for node in graph.nodes for each in tree_leaves(node.meta.get("val"))]
    tensors = [each for each in values if isinstance(each, torch.Tensor)]
    symbolic = [
        each for each in values if isinstance(each, torch.Tensor | torch.SymInt | torch.SymFloat)
    ]
    devices = sorted({str(each.device) for each in tensors})
    is_dynamic = bool(free_symbols(tensors))
    problem = ""
    if len(devices) > 1:
        problem = f"it has tensors on {' and '.join(devices)}"
    elif free_unbacked_symbols(symbolic):
        problem = "it reads a value or a size back from the device"
    elif any(map(uses_streams, graph.nodes)):
        problem = "it selects streams"
    elif any(
        getattr(node.target, "overloadpacket", None) in _STORAGE_REPLACING_OPS
        for node in graph.nodes
    ):
        problem = "it replaces or resizes a tensor's storage"
    elif any(
        torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ()) for node in graph.nodes
    ):
        problem = "it has an operator with the tag cudagraph_unsafe"
    elif is_dynamic and config.triton.cudagraph_skip_dynamic_graphs:
        problem = "it has dynamic shapes, and cudagraph_skip_dynamic_graphs is set"
    is_forward = not V.graph.is_inference and not V.graph.is_backward
    signature = GraphSignature(
        device=devices[-1],
        static_inputs=() if V.graph.is_backward else _static_inputs(),
        mutated_inputs=tuple(V.graph.mutated_input_idxs),
        visible_outputs=tuple(graph.output_node().meta.get("user_visible_output_idxs", ())),
        saves_for_backward=is_forward,
        is_backward=V.graph.is_backward,
        is_dynamic=is_dynamic,
    )
    return (
        "from torch_npu._inductor._replay import GraphReplayer, GraphSignature\n"
        f"call = GraphReplayer(call, {signature!r}, {problem!r}, "
        f"must_capture={config.triton.cudagraph_or_error!r})\n"
    )


_STORAGE_REPLACING_OPS = (
    torch.ops.aten.set_,
    torch.ops.aten.resize_,
    torch.ops.inductor.resize_storage_bytes_,
)


def _static_inputs() -> tuple[int, ...]:
    """Parameters, buffers and what `mark_static_address` has marked."""
    context = TracingContext.try_get()
    return (
        tuple(context.fw_metadata.static_input_indices) if context and context.fw_metadata else ()
    )
