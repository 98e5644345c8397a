"""Tests the links between a job's ranks on one node."""

import itertools
import json
import math
import os
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist

from torch_npu._C._distributed_c10d import AuthenticatedStore, ProcessGroupHCCL, _fresh_store
from torch_npu._process_groups import hccl_backend
from torch_npu._torch_private import PrefixStore
from torch_npu.health.checks import _speeds
from torch_npu.health.checks._links import LinkTester, Pair, TransferStats, payload_bytes
from torch_npu.health.checks._timing import REFERENCE_SPEEDS

_TIMEOUT_SECONDS = 300.0  # For a transfer or another rank's note.
_NO_ANSWER = f"another rank of the node did not answer in {_TIMEOUT_SECONDS:g} s"
_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")

_T = TypeVar("_T")

# By default group. The node's group belongs to torch.distributed, and ends with that one.
_joined: "weakref.WeakKeyDictionary[dist.ProcessGroup, NodeLinks]" = weakref.WeakKeyDictionary()


class NodeLinks:
    """Results travel through the store, since a bad link must not carry its own verdict."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self._store: AuthenticatedStore  # Of the latest test.
        self._notes = 0
        self._posted: list[str] = []

    @classmethod
    def join(cls) -> "NodeLinks":
        """The first time, every rank of the job must call this."""
        if not dist.is_initialized():
            raise RuntimeError("'hccs' needs torch.distributed.init_process_group() first")
        world = cast(dist.ProcessGroup, dist.group.WORLD)
        if world not in _joined:
            timeout = timedelta(seconds=_TIMEOUT_SECONDS)
            group, _ = dist.new_subgroups(_ranks_per_node(), timeout=timeout, backend="hccl")
            _joined[world] = cls(group)
        return _joined[world]

    @property
    def group(self) -> dist.ProcessGroup:
        """The process group of this node's ranks."""
        return cast(dist.ProcessGroup, self._group())

    def backend(self) -> ProcessGroupHCCL:
        """That group's hccl backend, which the vendor's test takes."""
        return cast(ProcessGroupHCCL, hccl_backend(self.group))

    def test(self) -> tuple[list[str], list[str]]:
        """Describes the links that corrupt data and those that are slow, alike on all ranks."""
        self._renew_store()
        tester = self._prepare()
        ends: dict[Pair, list[TransferStats]] = defaultdict(
            lambda: [TransferStats(), TransferStats()]
        )

        def visit_pairs(transfer: Any) -> None:
            me = self.group.rank()
            for pair in itertools.combinations(range(self.group.size()), 2):
                mine = astuple(transfer(self.group, sum(pair) - me)) if me in pair else None
                for end, numbers in zip(ends[pair], self._share(pair, mine), strict=True):
                    end.add(TransferStats(int(numbers[0]), int(numbers[1]), float(numbers[2])))

        def speeds() -> dict[Pair, float]:
            return {pair: min(end.bandwidth for end in both) for pair, both in ends.items()}

        visit_pairs(tester.check)
        # No limit in seconds, which the ranks would reach at different passes.
        _speeds.LINKS.sample(
            lambda: visit_pairs(tester.measure),
            lambda limit: _speeds.LINKS.slow(speeds(), limit=limit),
            math.inf,
        )
        corrupt = [
            f"{self._name(pair)} corrupted {wrong} of {a.transfers + b.transfers} transfers"
            for pair, (a, b) in ends.items()
            if (wrong := a.wrong + b.wrong)
        ]
        slow = [
            f"{self._name(pair)} carries {speeds()[pair] / 1e9:.3g} GB/s, {factor:.1f} times less "
            "than the others"
            for pair, factor in _speeds.LINKS.slow(speeds()).items()
        ]
        return corrupt, slow

    def _renew_store(self) -> None:
        """No note of an earlier test or attempt can pass for one of this."""
        group, timeout = self.group, timedelta(seconds=_TIMEOUT_SECONDS)
        shared = PrefixStore("stress_detect", group.get_group_store())
        ranks = dist.get_process_group_ranks(group)
        try:
            fresh = _fresh_store(shared, "stress_detect", group.rank(), ranks, timeout)
        except dist.DistBackendError as error:
            raise TimeoutError(_NO_ANSWER) from error
        for key in self._posted:  # Everybody has left the test before.
            self._store.delete_key(key)
        self._store, self._notes, self._posted = fresh, 0, []

    def _prepare(self) -> LinkTester:
        """No rank may start a transfer that another will not, since that would end the job."""
        _, sizes = self._on_all_ranks(REFERENCE_SPEEDS["vector"].fit, int)
        return self._on_all_ranks(lambda: LinkTester(payload_bytes(max(sizes))), bool)[0]

    def _on_all_ranks(
        self, step: Callable[[], _T], summarize: Callable[[_T], int]
    ) -> tuple[_T, list[int]]:
        """This rank's result and everybody's summary. If one rank fails, all raise."""
        try:
            note: int | str = summarize(result := step())
        except RuntimeError as error:
            note = str(error).partition("\n")[0]
        notes = self._share(tuple(range(self.group.size())), note)
        for rank, each in enumerate(notes):
            if isinstance(each, str):
                raise RuntimeError(f"on rank {dist.get_global_rank(self.group, rank)}: {each}")
        return result, notes

    def _share(self, senders: tuple[int, ...], mine: object) -> list[Any]:
        self._notes += 1
        store, prefix = self._store, f"{self._notes}/"
        if self.group.rank() in senders:
            self._posted.append(f"{prefix}{self.group.rank()}")
            store.set(self._posted[-1], json.dumps(mine))
        keys = [f"{prefix}{rank}" for rank in senders]
        deadline, pause = time.monotonic() + _TIMEOUT_SECONDS, 0.001
        while not store.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError(_NO_ANSWER)
            time.sleep(pause := min(1.2 * pause, 0.05))
        return [json.loads(note) for note in store.multi_get(keys)]

    def _name(self, pair: Pair) -> str:
        a, b = (dist.get_global_rank(self.group, rank) for rank in pair)
        return f"the link between ranks {a} and {b}"


def _ranks_per_node() -> int:
    for name in _VARIABLES:
        if not os.environ.get(name, "").strip().isdecimal():
            raise ValueError(f"'hccs' needs a number in {name}, as torchrun sets it")
    count = int(os.environ["LOCAL_WORLD_SIZE"])
    if count == 0 or dist.get_world_size() % count:
        raise ValueError(f"LOCAL_WORLD_SIZE={count} does not divide {dist.get_world_size()} ranks")
    return count
