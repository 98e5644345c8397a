"""NPUGraph, and the block that captures into one."""

import contextlib
import functools
import os
import weakref
from typing import NoReturn

import torch

from torch_npu._C import _graphs
from torch_npu._errors import ErrCode, graph_error
from torch_npu.npu import utils
from torch_npu.npu._capture_guards import guard_capture
from torch_npu.npu.memory._pools import MemPool
from torch_npu.npu.streams import Stream

Pool = tuple[int, int] | MemPool | None

_ERROR_MODES = ("global", "thread_local", "relaxed")


def graph_pool_handle() -> tuple[int, int]:
    """The id of a new memory pool, for graphs that never run at the same time to share."""
    return _graphs.new_pool_id()


def refuse_update(name: str) -> NoReturn:
    """The error of every call that would change a graph after its capture."""
    raise NotImplementedError(
        f"{name} is not supported: it changes the host arguments of the vendor's inference "
        "operators in a captured graph, and this package has none of those. Keep what changes in "
        "a tensor, or capture again." + graph_error(ErrCode.NOT_SUPPORT)
    )


def _id_of(pool: Pool) -> tuple[int, int]:
    match pool:
        case None:
            return 0, 0
        case MemPool():
            return pool.id
        case (int(first), int(second)) if 0 <= first < 2**64 and 0 <= second < 2**64:
            return first, second
    raise TypeError(
        f"Expected a pool from graph_pool_handle() or NPUGraph.pool(), or a MemPool, but got "
        f"{pool!r}." + graph_error(ErrCode.TYPE)
    )


class NPUGraph:
    """Work on one device, with the addresses that it had when it was captured."""

    def __init__(self) -> None:
        self._graph = _graphs.Graph()
        self._while_capturing = contextlib.ExitStack()
        weakref.finalize(self, self._while_capturing.close)

    def capture_begin(self, pool: Pool = None, capture_error_mode: str = "global") -> None:
        """Starts capturing the current stream, which must not be the default one.

        In the `global` mode, no other thread may synchronize the device meanwhile.
        """
        if capture_error_mode not in _ERROR_MODES:
            raise ValueError(
                f"capture_error_mode must be one of {', '.join(_ERROR_MODES)}, but got "
                f"{capture_error_mode!r}." + graph_error(ErrCode.VALUE)
            )
        self._graph.capture_begin(_id_of(pool), capture_error_mode == "global")
        guard_capture(self._while_capturing)

    def capture_end(self) -> None:
        """Ends the capture. If a call in it was refused, this raises and there is no graph."""
        with self._while_capturing:
            self._graph.capture_end()

    def replay(self) -> None:
        """Runs the captured work on the current stream of the graph's device."""
        self._graph.replay()

    def reset(self) -> None:
        """Drops the graph and its hold on its pool, or gives up a capture in progress."""
        with self._while_capturing:
            self._graph.reset()

    def pool(self) -> tuple[int, int]:
        """The id of this graph's memory pool, for another capture to share."""
        return self._graph.pool()

    def debug_dump(self, debug_path: str | os.PathLike[str]) -> None:
        """Writes the steps and their order as a Graphviz file."""
        self._graph.debug_dump(os.fsencode(debug_path))

    def update(self, cpu_update_input: object) -> NoReturn:
        """Would change the host arguments of captured operators. Raises NotImplementedError."""
        refuse_update("NPUGraph.update")


@functools.cache
def capture_stream(device: int) -> Stream:
    """One for all captures, since a pool's memory is reused only on the stream that took it."""
    return Stream(device)


class graph:
    """Captures the work of a `with` block. If the block raises, the graph stays empty."""

    def __init__(
        self,
        npu_graph: NPUGraph,
        pool: Pool = None,
        stream: torch.Stream | None = None,
        auto_dispatch_capture: bool = False,
        capture_error_mode: str = "global",
    ) -> None:
        if not isinstance(npu_graph, NPUGraph):
            raise TypeError(
                f"Expected an NPUGraph, but got {npu_graph!r}." + graph_error(ErrCode.TYPE)
            )
        if auto_dispatch_capture:
            refuse_update("auto_dispatch_capture")
        self.npu_graph = npu_graph
        self._pool = pool
        self._stream = stream
        self._error_mode = capture_error_mode

    def __enter__(self) -> None:
        stream = self._stream or capture_stream(utils.current_device())
        utils.synchronize(stream.device)
        with contextlib.ExitStack() as entered:
            entered.enter_context(utils.stream(stream))
            self.npu_graph.capture_begin(self._pool, self._error_mode)
            self._entered = entered.pop_all()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._entered:
            if error_type is None:
                self.npu_graph.capture_end()
            else:
                self.npu_graph.reset()


class ExternalEvent:
    """An event that orders a graph and work outside it.

    In a capture, each call becomes a step of every replay. A wait is for the latest record, and
    raises if there has been none since the event was created or reset.
    """

    def __init__(self) -> None:
        self._event = _graphs.ExternalEvent()

    def record(self, stream: torch.Stream | None = None) -> None:
        """Marks the position of `stream`, by default the current one."""
        self._event.record(stream or utils.current_stream())

    def wait(self, stream: torch.Stream | None = None) -> None:
        """Holds back the later work of `stream` until the latest record is reached."""
        self._event.wait(stream or utils.current_stream())

    def reset(self, stream: torch.Stream | None = None) -> None:
        """Forgets the record, in the order of `stream`."""
        self._event.reset(stream or utils.current_stream())
