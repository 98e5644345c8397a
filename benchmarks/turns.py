"""Contenders take turns, so that a drifting machine favours none of them."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch

WARM_UP = 5
_Contender = TypeVar("_Contender")


def in_turn(contenders: Iterable[_Contender], round_number: int) -> list[_Contender]:
    """The contenders in the order of this round, which is the reverse of the last."""
    return list(contenders)[:: -1 if round_number % 2 else 1]


def median_seconds(
    calls: Mapping[str, Callable[[], object]], rounds: int, repeat_first: bool = False
) -> dict[str, float]:
    """With ``repeat_first``, an untimed call brings each one's data back into the caches."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(WARM_UP + rounds):
        for name in in_turn(calls, number):
            if repeat_first:
                calls[name]()
            start = time.perf_counter()
            calls[name]()
            torch.accelerator.synchronize()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[WARM_UP:]) for name, each in times.items()}
