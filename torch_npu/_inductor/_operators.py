"""Code for a card and for strict mode: the graph's own operators, called one by one.

Inductor has no way to skip its lowering, so that is made cheap and its result is left unused.
"""

import copy
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.graph import CodeGen
from torch.package.importer import sys_importer

from torch_npu._errors import ErrCode, pta_error
from torch_npu._inductor import _launch
from torch_npu._inductor._replay_code import replay_code
from torch_npu._torch_private import OpOverload, tree_leaves
from torch_npu._torch_private.inductor import (
    BaseScheduling,
    PythonWrapperCodegen,
    V,
    ValueWithLineMap,
    _BoxedCodeGen,
    _format_import_block,
    inductor_prims,
    lowering,
    select_decomp_table,
)

_HEADER = """\
from torch_npu._inductor import _launch as npu_launch
self = npu_launch.GraphAttributes(globals())
"""


def results_of(node: Node) -> list[Node]:
    """The nodes that unpack an operator's several results."""
    return [user for user in node.users if user.target is operator.getitem]


def mark_as_fallback(node: Node) -> None:
    """Spares Inductor the lowering of a node whose operator will be called as it is."""
    target = node.target
    if not isinstance(target, OpOverload):
        return
    if target is torch.ops.aten._unsafe_index_put.default:
        # Upsampling's gradient has it. Its in-place form exists only as a generated kernel.
        node.target = target = torch.ops.aten.index_put.default
    if target not in lowering.lowerings and target in select_decomp_table():
        lowering.make_fallback(target, warn=False, override_decomp=True)
    values = tree_leaves(node.meta.get("val"))
    gives_tensors = any(isinstance(each, torch.Tensor) for each in values)
    is_functional = not any(each.alias_info for each in target._schema.arguments)
    if target.namespace == "aten" and gives_tensors and is_functional:
        node.meta["should_fallback"] = True


class Scheduling(BaseScheduling):
    """Generates nothing."""

    def group_fn(self, sizes: Any) -> Any:
        return tuple(map(tuple, sizes))

    def can_fuse_vertical(self, node1: Any, node2: Any) -> bool:
        return False

    def can_fuse_horizontal(self, node1: Any, node2: Any) -> bool:
        return False

    def codegen_node(self, node: Any) -> None:
        node.mark_run()

    def flush(self) -> None:
        pass


class Wrapper(PythonWrapperCodegen):
    """Writes the FX graph itself as the Python module."""

    def generate(self, is_inference: bool) -> tuple[ValueWithLineMap, ValueWithLineMap]:
        source = _HEADER + function_source("call", V.graph.orig_gm, _BoxedCodeGen()) + replay_code()
        return ValueWithLineMap(source, []), ValueWithLineMap("", [])


def function_source(name: str, module: GraphModule, convention: CodeGen) -> str:
    """Source that defines `name` as the graph, after its subgraphs."""
    graph = copy.deepcopy(module.graph)
    graph.set_codegen(convention)
    subgraphs = []
    for node in graph.nodes:
        if node.op == "get_attr":
            value = operator.attrgetter(node.target)(module)
            node.target = f"{name}_{node.name}"
            if isinstance(value, GraphModule):
                subgraphs.append(function_source(node.target, value, CodeGen()))
            elif isinstance(value, torch.Tensor):
                V.graph.constants[node.target] = value
            else:
                V.graph.torchbind_constants[node.target] = getattr(value, "real_obj", value)
        elif node.op == "call_function":
            _check_callable(node.target)
            stream = node.meta.get("custom", {}).get("stream")
            if stream is not None and isinstance(node.target, OpOverload):
                node.args, node.target = (stream, node.target, *node.args), _launch.on_stream
    code = graph.python_code("self")
    imports = _format_import_block(code.globals, sys_importer)
    return "\n".join([*subgraphs, imports, code.src, f"{name} = forward.__get__(self)\n"])


def _check_callable(target: Any) -> None:
    if target in (inductor_prims.random, inductor_prims.randint):
        setting = "fallback_random=False"
    elif hasattr(target, "_inductor_lowering_function"):
        setting = "pattern_matcher=True"
    else:
        return
    raise NotImplementedError(
        f"Inductor's option {setting} has put {target.__name__} in the graph, which needs "
        "generated kernels. The cann driver and strict mode have none. Remove the option."
        + pta_error(ErrCode.NOT_SUPPORT)
    )
