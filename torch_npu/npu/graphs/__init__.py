"""Graphs: work that is captured once, and replayed without Python or the dispatcher."""

from typing import NoReturn

from torch_npu.npu.graphs._callables import make_graphed_callables
from torch_npu.npu.graphs._capture import (
    ExternalEvent,
    NPUGraph,
    graph,
    graph_pool_handle,
    refuse_update,
)
from torch_npu.npu.streams import is_current_stream_capturing

__all__ = [
    "ExternalEvent",
    "NPUGraph",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "is_current_stream_capturing",
    "make_graphed_callables",
]


def graph_task_group_begin(stream: object) -> NoReturn:
    """Would begin a group of captured tasks that can be updated. Raises NotImplementedError."""
    refuse_update("graph_task_group_begin")


def graph_task_group_end(stream: object) -> NoReturn:
    """Would end a group of captured tasks that can be updated. Raises NotImplementedError."""
    refuse_update("graph_task_group_end")


def graph_task_update_begin(stream: object, handle: object) -> NoReturn:
    """Would begin to update a group of captured tasks. Raises NotImplementedError."""
    refuse_update("graph_task_update_begin")


def graph_task_update_end(stream: object) -> NoReturn:
    """Would end the update of a group of captured tasks. Raises NotImplementedError."""
    refuse_update("graph_task_update_end")
