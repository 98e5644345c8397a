"""Runs a function on several ranks.

Ranks are forked from a server that has imported torch once, so a job starts in a fraction of a
second. The first rank to fail ends the job, and the failure shows every rank's output.
"""

import multiprocessing
import os
import pickle
import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import torch.distributed as dist

from torch_npu import npu
from torch_npu._errors import ErrCode, dist_error
from torch_npu._local_job import LocalJobError, Member, run_local_job
from torch_npu._torch_private import Store
from torch_npu_watchdog.rank import ending

_context = multiprocessing.get_context("forkserver")
# Of these, the server imports the ones that are installed.
preloaded = ["torch_npu.testing._preload", "pytest"]

_Result = TypeVar("_Result")


@dataclass
class Rank:
    """What a rank's function is given."""

    rank: int
    size: int
    store: Store

    def init(self, backend: str = "hccl", timeout: float = 60, **options: Any) -> None:
        """Joins the default group, for a rank that was started with `init=False`."""
        dist.init_process_group(
            backend,
            store=self.store,
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=timeout),
            **options,
        )

    def announce(self, name: str) -> None:
        """With `wait_for`, orders ranks without the backend under test."""
        self.store.set(f"test/{name}", "")

    def wait_for(self, *names: str) -> None:
        """Returns once some rank has announced each of the names."""
        self.store.wait([f"test/{name}" for name in names])

    def meet(self, name: str) -> None:
        """A barrier of all ranks that does not use the backend under test."""
        self.announce(f"{name}/{self.rank}")
        self.wait_for(*(f"{name}/{rank}" for rank in range(self.size)))


def run_ranks(
    function: Callable[[Rank], _Result],
    size: int,
    *,
    nodes: Sequence[str] | None = None,
    env: Mapping[str, object] | None = None,
    init: bool = True,
    timeout: float = 60,
    killed: Collection[int] = (),
    deadline: float = 240,
) -> list[_Result | None]:
    """Calls `function(Rank)` on each of `size` ranks, and returns the results by rank.

    Rank r has selected device r and, if `init`, joined an hccl group with that `timeout`. `nodes`
    gives each rank's node, as in "aab". The ranks in `killed` are expected to die. Raises
    AssertionError, with every rank's output, if another fails or `deadline` seconds pass.
    """
    if size < 1 or (nodes and len(nodes) < size):
        raise ValueError(
            f"A job needs at least one rank, and a node for each, but got size={size} and "
            f"nodes={nodes!r}." + dist_error(ErrCode.VALUE)
        )
    _context.set_forkserver_preload(preloaded)
    try:
        return run_local_job(
            partial(_call, cloudpickle.dumps(function), nodes, init, timeout),
            size,
            context=_context,
            env={name: str(value) for name, value in (env or {}).items()},
            seconds=deadline,
            store_timeout=timedelta(seconds=120),
            captures_output=True,
            killed=killed,
        )
    except LocalJobError as error:
        raise AssertionError(str(error)) from None


def _call(
    function: bytes, nodes: Sequence[str] | None, init: bool, timeout: float, member: Member
) -> Any:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if nodes:
        os.environ["TORCH_NPU_NODE_ID"] = nodes[member.rank]
    me = Rank(member.rank, member.ranks, member.store)
    if init:
        npu.set_device(me.rank)
        me.init(timeout=timeout)
    result = pickle.loads(function)(me)
    if dist.is_initialized():
        dist.destroy_process_group()
    ending.forget_unheard_verdict()  # A test may plant a fault that only some ranks meet.
    return result
