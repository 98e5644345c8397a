"""Who is to blame, and whether the run goes on. Pure functions of what the nodes report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import msgspec

BLAME_LIMIT = 3
_PROGRAM_BUGS = ("mismatch", "deadlock")
_GONE = ("dead", "unreachable")
_NOT_HARDWARE = (*_PROGRAM_BUGS, "dead", "stalled", "exit")


@dataclass(frozen=True)
class RunState:
    """The run's history. Every node carries it into the next round, where the newest counts."""

    run_id: str
    revision: int = 0
    generation: int = -1
    failures: int = 0  # The restarts that count toward --max-restarts.
    restarts: dict[str, int] = field(default_factory=dict)  # All of them, by cause.
    blames: dict[str, int] = field(default_factory=dict)  # By node.
    hardware_incidents: int = 0
    suspects: list[str] = field(default_factory=list)  # Stayed when their only link was bad.
    # From the start of workers to the decision on their end: the nodes' names, by launcher.
    working: dict[str, str] = field(default_factory=dict)

    @property
    def recency(self) -> tuple[int, bool]:
        """A launcher that leaves in good order clears `working`. A decision still beats that."""
        return self.revision, not self.working

    def excludes(self, node: str) -> bool:
        """Whether the node has been blamed too often to take part."""
        return self.blames.get(node, 0) >= BLAME_LIMIT


class Node(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A launcher, as the others of its round know it. Each of them decodes all, so it is light."""

    name: str
    pid: int
    role: str
    workers: int
    is_checked: bool = False  # By a preflight since the last hardware incident.
    launcher: str = ""  # Tells its process from any other, before or after.


@dataclass(frozen=True)
class JoinRequest:
    """What a node brings to a round."""

    node: Node
    state: RunState
    store_port: int = 0  # Of the workers' store, from the first node.
    store_host: str = ""


@dataclass(frozen=True)
class Decision:
    """What follows from the end of a generation."""

    action: str  # "succeed", "restart" or "stop".
    state: RunState
    cause: str = ""  # The watchdog's kind, "exit", "lost" or "membership".
    root_cause: str = ""
    consequence: str = ""
    culprit_ranks: list[int] = field(default_factory=list)  # Their processes are not kept.
    fenced: list[int] = field(default_factory=list)  # Nodes that lose their place at once.


@dataclass(frozen=True)
class RoundPlan:
    """The nodes of a round in rank order, and where their workers find each other."""

    nodes: list[Node]  # Empty if one did not arrive.
    state: RunState
    store_port: int = 0
    store_host: str = ""
    overdue: Decision | None = None  # On the last generation, if its own nodes could make none.

    def ranks_of(self, index: int) -> range:
        """The global ranks of one node's workers."""
        first = sum(node.workers for node in self.nodes[:index])
        return range(first, first + self.nodes[index].workers)

    def nodes_within(self, ranks: Sequence[int]) -> list[int]:
        """The nodes of which all workers are among `ranks`."""
        ends, named = accumulate(node.workers for node in self.nodes), set(ranks)
        spans = (range(end - node.workers, end) for end, node in zip(ends, self.nodes, strict=True))
        return [index for index, span in enumerate(spans) if named.issuperset(span)]

    def nodes_gone(self, verdict: "Verdict") -> list[int]:
        """The nodes on which the watchdog has lost every worker."""
        return self.nodes_within(verdict.culprit_ranks) if verdict.kind in _GONE else []


@dataclass(frozen=True)
class Verdict:
    """What the watchdog has found."""

    kind: str
    culprit_ranks: list[int]
    text: str


@dataclass(frozen=True)
class NodeReport:
    """How a round ended on one node."""

    status: str  # "succeeded", "failed", "interrupted" or "left".
    is_first: bool = False  # To end the round.
    failure: str = ""  # How its first worker ended.
    verdict: Verdict | None = None


@dataclass(frozen=True)
class Limits:
    """What the options allow a run to do after a failure."""

    max_restarts: int
    has_substitutes: bool = True  # Whether another node could ever join.
    awaits_substitutes: bool = True


def open_round(requests: Sequence[JoinRequest | None], limits: Limits) -> RoundPlan:
    """Plans a round from the newest state. `requests` has None for a node that did not answer."""
    present = [request for request in requests if request]
    state = max((request.state for request in present), key=lambda each: each.recency)
    if len(present) < len(requests):
        return RoundPlan([], state)
    overdue = _close_undecided(state, [request.node for request in present], limits)
    state = overdue.state if overdue else replace(state, working={})
    names = Counter(request.node.name for request in present)
    nodes = [
        msgspec.structs.replace(
            node,
            # Launchers that share a host must not share their blame.
            name=node.name if names[node.name] == 1 else f"{node.name}/{node.pid}",
            is_checked=node.is_checked and known.hardware_incidents == state.hardware_incidents,
        )
        for node, known in ((request.node, request.state) for request in present)
    ]
    state = replace(state, revision=state.revision + 1, generation=state.generation + 1)
    return RoundPlan(nodes, state, present[0].store_port, present[0].store_host, overdue)


def start_work(plan: RoundPlan) -> RoundPlan:
    """Notes whose workers start, so that the generation counts even if they all vanish."""
    working = {node.launcher: node.name for node in plan.nodes}
    state = replace(plan.state, revision=plan.state.revision + 1, working=working)
    return replace(plan, state=state)


def _close_undecided(state: RunState, nodes: Sequence[Node], limits: Limits) -> Decision | None:
    """For a generation that took all its launchers with it, or the store where they decide."""
    launchers = {node.launcher for node in nodes}
    if not (lost := [name for each, name in state.working.items() if each not in launchers]):
        return None
    # What ends several nodes at once, and leaves none, says nothing about any of them.
    blamed = [] if len(lost) == len(state.working) > 1 else lost
    state = replace(state, revision=state.revision + 1, working={})
    root_cause = f"lost: the launcher of {_list_nodes(lost)} has gone without a word."
    return _count_failure(state, "lost", root_cause, blamed, limits)


def close_round(plan: RoundPlan, reports: Sequence[NodeReport | None], limits: Limits) -> Decision:
    """`reports` has None for a node that did not answer."""
    state = replace(plan.state, revision=plan.state.revision + 1, working={})
    if all(report and report.status == "succeeded" for report in reports):
        return Decision("succeed", state)

    left = [index for index, report in enumerate(reports) if report and report.status == "left"]
    cause, culprits, root_cause = _root_cause(plan, reports)
    left_first = any(report and report.is_first and report.status == "left" for report in reports)
    # The workers of a node that leaves look dead to the others, who fail in turn.
    if not cause or left_first or (culprits and set(culprits) <= set(left)):
        change = f"Left on a signal: {_names(plan, left)}." if left else "The nodes have changed."
        if left and not limits.awaits_substitutes:
            return Decision("stop", state, "membership", change, "no restarts are allowed")
        state = replace(state, restarts=_plus(state.restarts, ["membership"]))
        return Decision("restart", state, "membership", change, "this costs no restart")
    names = [plan.nodes[at].name for at in culprits if at not in left]
    decision = _count_failure(state, cause, root_cause, names, limits)
    if not (verdict := _first_verdict(reports)):
        return decision
    # A launcher that is merely silent may be cut off from the rendezvous, with workers at work.
    fenced = [at for at in plan.nodes_gone(verdict) if reports[at] is None]
    return replace(decision, culprit_ranks=verdict.culprit_ranks, fenced=fenced)


def _count_failure(
    state: RunState, cause: str, root_cause: str, culprits: list[str], limits: Limits
) -> Decision:
    if cause in _PROGRAM_BUGS and cause in state.restarts:
        why = f"a {cause} that repeats is a bug in the program, which no restart will cure"
        return Decision("stop", state, cause, root_cause, why)
    if state.failures >= limits.max_restarts:
        why = f"no restarts are left (--max-restarts={limits.max_restarts})"
        return Decision("stop", state, cause, root_cause, why)

    is_blameless = cause in _PROGRAM_BUGS or not limits.has_substitutes
    blamed = [] if is_blameless else culprits
    state = replace(
        state,
        failures=state.failures + 1,
        restarts=_plus(state.restarts, [cause]),
        blames=_plus(state.blames, blamed),
        hardware_incidents=state.hardware_incidents + (cause not in _NOT_HARDWARE),
    )
    notes = [f"restart {state.failures} of {limits.max_restarts}"]
    notes += [f"blame {state.blames[name]} of {BLAME_LIMIT} for node {name}" for name in blamed]
    return Decision("restart", state, cause, root_cause, "; ".join(notes))


def _root_cause(
    plan: RoundPlan, reports: Sequence[NodeReport | None]
) -> tuple[str, list[int], str]:
    """The cause, the nodes at fault and the explanation, from the best evidence there is."""
    if all(report and report.status != "failed" for report in reports):
        return "", [], ""  # Whatever verdict there is, the script has recovered from it.
    heard = _first_to_last(reports)
    if verdict := _first_verdict(reports):
        ranks = set(verdict.culprit_ranks)
        nodes = [at for at in range(len(reports)) if not ranks.isdisjoint(plan.ranks_of(at))]
        exits = [report.failure for at, report in heard if at in nodes and report.failure]
        note = f"\n  First exit there: {exits[0]}" if exits and verdict.kind == "dead" else ""
        return verdict.kind, nodes, verdict.text + note
    if lost := [index for index, report in enumerate(reports) if report is None]:
        return "lost", lost, f"lost: the launcher of {_names(plan, lost)} does not answer."
    for index, report in heard:
        if report.failure:
            return "exit", [index], f"exit: {report.failure}"
    return "", [], ""


def _first_to_last(reports: Sequence[NodeReport | None]) -> list[tuple[int, NodeReport]]:
    heard = [(index, report) for index, report in enumerate(reports) if report]
    return sorted(heard, key=lambda each: not each[1].is_first)


def _first_verdict(reports: Sequence[NodeReport | None]) -> Verdict | None:
    return next((each.verdict for _, each in _first_to_last(reports) if each.verdict), None)


def _plus(counts: dict[str, int], keys: Sequence[str]) -> dict[str, int]:
    return dict(Counter(counts) + Counter(keys))


def _names(plan: RoundPlan, indices: Sequence[int]) -> str:
    return _list_nodes([plan.nodes[at].name for at in indices])


def _list_nodes(names: Sequence[str]) -> str:
    return f"node{'s' * (len(names) > 1)} " + ", ".join(names)
