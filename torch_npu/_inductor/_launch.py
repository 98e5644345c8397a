"""What generated code calls while it runs."""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable
from typing import Any

from torch_npu import _C, npu
from torch_npu._torch_private.dynamo_runtime import get_external_object_by_index

ENTRY_POINT = "npu_entry_point"

Call = Callable[[list[Any]], Any]

_serial_numbers = itertools.count()


@functools.cache
def operator(kernel: Any, name: str) -> Callable[..., None]:
    """The operator that launches a kernel which Inductor has loaded. Profiles show its name."""
    library = ctypes.CDLL(kernel.__self__.__file__)  # Never closed, so graphs may keep the address.
    address = ctypes.cast(library[ENTRY_POINT], ctypes.c_void_p).value
    assert address is not None
    return _C.define_generated_kernel(f"{name}.k{next(_serial_numbers)}", address)


class SideStream(contextlib.ExitStack):
    """Keeps another stream than the caller's selected, until it is closed."""

    def enter(self, index: int) -> None:
        """Selects the stream that Dynamo has registered under `index`."""
        self.enter_context(npu.stream(get_external_object_by_index(index)))


def on_stream(index: int, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` on the stream that Dynamo has registered under `index`."""
    with npu.stream(get_external_object_by_index(index)):
        return function(*args, **kwargs)


def restoring_stream(call: Call) -> Call:
    """An error must not leave the caller on one of the graph's streams."""

    def guarded(arguments: list[Any]) -> Any:
        with npu.stream(npu.current_stream()):
            return call(arguments)

    return guarded


class GraphAttributes:
    """The `self` of a graph: its constants and subgraphs, which are a module's globals."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def function(name: str, source: str, namespace: dict[str, Any]) -> Any:
    """A subgraph of the module with that namespace. `source` defines it, at the first call."""
    if name not in namespace:
        namespace.setdefault("self", GraphAttributes(namespace))
        exec(source, namespace)
    return namespace[name]
