"""The flight recorder of the calls that the recorder has seen."""

import time
from collections import Counter

from torch_npu_watchdog.board.records import Trace, TracedGroup, TraceEntry
from torch_npu_watchdog.recorder.groups import COLLECTIVES, Group, Operation


def make_trace(rank: int, operations: list[Operation], calls: int) -> Trace:
    """A rank's trace. `operations` are the latest of so many `calls`."""
    now = time.monotonic()
    epoch = time.time() - now
    collectives: dict[Group, int] = {}
    transfers: Counter[Group] = Counter()
    entries = []
    for operation in operations:
        template, ended = operation.template, operation.ended
        queue, arguments = template.queue, template.arguments
        group, (kind, peer, tag) = queue.group, queue.key
        assert arguments is not None
        if queue.key is COLLECTIVES:
            collectives[group] = operation.sequence
        else:
            transfers[group] += 1
        has_started = ended is not None or operation.sequence <= queue.started
        created_ns = int((epoch + operation.created) * 1e9)
        entries.append(
            TraceEntry(
                group.number,
                kind,
                peer,
                operation.as_call(now),
                "completed" if ended else "started" if has_started else "scheduled",
                collectives.setdefault(group, 0),
                transfers[group],
                arguments.sizes(arguments.inputs),
                arguments.sizes(arguments.outputs),
                arguments.scalar_type,
                created_ns,
                created_ns * has_started,
                int((epoch + ended) * 1e9) if ended else 0,
                group.timeout,
                operation.awaited,
                operation.background,
                operation.listens and operation.waited < group.timeout,
                tag,
            )
        )
    groups = [TracedGroup(each.number, each.name, each.runs, each.backend) for each in collectives]
    return Trace(rank, calls - len(entries), groups, entries)
