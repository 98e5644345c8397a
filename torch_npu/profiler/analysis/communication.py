"""The two JSON files about one rank's collectives, by step."""

import collections
from collections.abc import Iterator
from typing import Any

from torch_npu.profiler.analysis.trace import CollectiveCall, Trace, is_communication


class CommunicationReport:
    """One rank's calls. It holds little, so that all ranks are matched before any is written."""

    def __init__(self, trace: Trace) -> None:
        self._rank, self._groups = trace.rank or 0, trace.groups
        self._entries: list[tuple[str, str, float, CollectiveCall]] = []
        launches = (work.launched for work in trace.work if is_communication(work))
        for launched, call in zip(launches, trace.calls, strict=True):
            index = trace.step_at(launched)
            number = None if index is None else trace.steps[index].number
            step = "step" if number is None else f"step{number}"
            family = "p2p" if call.kind in ("send", "recv") else "collective"
            self._entries.append((step, family, trace.base + call.start, call))

    def times(self) -> dict[str, Any]:
        """The content of `communication.json`: how long each call waited and transferred."""
        steps = _by_step()
        for step, family, started, call in self._entries:
            elapsed = call.end - call.start
            times = {"Start Timestamp(us)": started, "Elapse Time(ms)": _ms(elapsed)}
            if call.waited is not None:
                times["Wait Time(ms)"] = _ms(call.waited)
                times["Transit Time(ms)"] = _ms(elapsed - call.waited)
            peer = f"_{call.peer}" if family == "p2p" else ""
            name = f"{call.kind}{peer}_{call.sequence}@{self._groups[call.group].name}"
            steps[step][family][name] = {"Communication Time Info": times}
        return steps

    def matrix(self) -> dict[str, Any]:
        """The content of `communication_matrix.json`: how much went to each peer."""
        steps = _by_step()
        for step, family, _, call in self._entries:
            for peer, size in self._destinations(call):
                name = f"{call.kind}-total@{self._groups[call.group].name}"
                links = steps[step][family].setdefault(name, {})
                link = links.setdefault(f"{self._rank}-{peer}", {"Transit Size(MB)": 0})
                link["Transit Size(MB)"] += size / 1e6
        return steps

    def _destinations(self, call: CollectiveCall) -> Iterator[tuple[int, float]]:
        """The bytes of this rank's input that each other rank's result depends on."""
        ranks = self._groups[call.group].ranks
        is_root = call.peer == self._rank
        if call.kind in ("recv", "barrier") or (
            call.kind in ("broadcast", "scatter") and not is_root
        ):
            return
        for index, peer in enumerate(ranks):
            if peer == self._rank or (
                call.kind in ("send", "reduce", "gather") and peer != call.peer
            ):
                continue
            if call.kind not in ("reduce_scatter", "scatter", "all_to_all"):
                yield peer, call.input_bytes
            elif len(call.split_bytes) == len(ranks):
                yield peer, call.split_bytes[index]
            else:
                yield peer, call.input_bytes / len(ranks)


def _by_step() -> dict[str, Any]:
    return collections.defaultdict(lambda: {"collective": {}, "p2p": {}})


def _ms(microseconds: float) -> float:
    return round(microseconds / 1000, 6)
